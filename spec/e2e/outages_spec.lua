local Process = require "spec.support.process"
local Shop = require "spec.e2e.shop"
local clusters = require "spec.topologies.clusters"
local outside = require "spec.support.outside"
local support = require "spec.support"

local function on_redis(config, parts)
  local server = support.servers.redis { config = config }
  parts = parts or {}
  parts.redis_url, parts.env = server.url, { MOONPOST_REDIS_URL = server.url }
  return Shop.new(parts), server
end

describe("a handler's script", function()
  it("that answers in the words of an outage or a redirect runs once, and fails", function()
    local shop = Shop.new {
      consumer = "retry = {},",
      handler = [[redis("EVAL", "redis.call('RPUSH', KEYS[1], 'x') return redis.error_reply(ARGV[1])",
        1, "$APP:scripts", msg.data.words)]],
    }
    shop:start()
    local replies = { "BUSY later", "OOM no stock", "MOVED 5 127.0.0.1:1" }
    for index, words in ipairs(replies) do
      shop:publish(('{"words":"%s"}'):format(words), { message_id = tostring(index) })
    end
    for index, record in ipairs(shop:failures(3)) do
      assert.matches("EVAL: " .. replies[index], record.error, 1, true)
    end
    assert.equal(3, #shop:list "scripts")
  end)
end)

describe("a full Redis", function()
  it("is an outage to a script, and still takes a pause, a reload and a resume", function()
    local shop = on_redis({}, { app = 'server_timeout = "300ms",' })
    shop:start()
    shop.redis("CONFIG", "SET", "maxmemory", 1000)
    local script = [[print(select(2, pcall(moonpost.redis.call, "EVAL", "redis.call('SET', 'a', 1)", 0)).code)]]
    local running = shop:spawn("exec", shop:script(script))
    shop:ok("pause", "work")
    assert.same({ "work" }, shop.redis("SMEMBERS", ("{%s:0}:paused"):format(shop.name)))
    assert.matches("took generation 2", shop:ok("reload").stdout)
    shop:ok("resume", "work")
    running:await "unavailable\n"
  end)
end)

describe("a commit that Redis can never take", function()
  local HANDLER = [[for _ = 1, msg.data.sends or 0 do msg:send("big", ("x"):rep(7 << 20)) end]]
  local CASES = {
    { config = "maxmemory 32mb", cause = "maxmemory`, now 32 MiB", rate = 1 << 20 },
    { config = "maxmemory 36mb", cause = "maxmemory`, now 36 MiB" },
    { config = "proto-max-bulk-len 2mb", cause = "hangs up on it" },
  }
  for _, case in ipairs(CASES) do
    it(("fails alone and by name under %s%s"):format(case.config, case.rate and ", over a slow link" or ""), function()
      local shop, server = on_redis({ case.config }, { handler = HANDLER, routes = 'big = { exchange = "$APP" }' })
      if case.rate then
        local link = support.proxy(server.url)
        link:throttle(case.rate)
        shop.env.MOONPOST_REDIS_URL = link.url
      end
      local worker = shop:start()
      shop:publish('{"sends":5}', { message_id = "large" })
      local ids, lines = Shop.numbered(200)
      shop:ok("send", "job", "--id-field", "n", { input = lines })
      shop:expect("done", ids)
      assert.matches("too large for Redis.*" .. case.cause, shop:failures(1)[1].error)
      shop:finish(worker)
    end)
  end
end)

describe("a slow link to Redis", function()
  it("carries a large commit for longer than the limit on silence, while small ones pass it", function()
    local link = support.proxy(support.servers.redis_url())
    local shop = Shop.new {
      env = { MOONPOST_REDIS_URL = link.url },
      handler = [[if msg.id == "large" then msg:write("SET", "$APP:large", ("x"):rep(7 << 20), "EX", 1) end]],
    }
    link:throttle(1 << 20)
    local worker = shop:start()
    shop:publish("{}", { message_id = "large" })
    shop:expect("runs", { "large" })
    shop:publish("{}", { message_id = "small" })
    shop:expect("done", { "large", "small" })
    assert.same({ "small", "large" }, shop:list "done")
    assert.not_matches("unavailable", worker:log())
  end)
end)

describe("several Redis URLs", function()
  it("lead to the primary although a replica comes first, and a replica alone is named", function()
    local primary = clusters.redis()
    local replica = clusters.replica(primary.port)
    local shop = Shop.new { env = { MOONPOST_REDIS_URL = clusters.urls { replica, primary } } }
    assert.equal("master\n", shop:exec('print(moonpost.redis.call("ROLE")[1])').stdout)
    local alone = shop:run("doctor", { env = { MOONPOST_REDIS_URL = replica.url } })
    assert.matches("it is a replica.*name the primary", alone.stdout)
  end)

  it("lead past a node that is in no cluster, and doctor asks each primary", function()
    local bus = require("moonpost.host").system.free_port()
    local removed = clusters.redis { "cluster-enabled yes", "cluster-port " .. bus }
    local nodes = clusters.redis_cluster(0)
    local shop = Shop.new { env = { MOONPOST_REDIS_URL = clusters.urls { removed, table.unpack(nodes) } } }
    shop:start():stop()
    for index = 2, 3 do
      nodes[index].call("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    end
    local printed = shop:run("doctor").stdout
    for index = 2, 3 do
      assert.matches(nodes[index].port .. " has the eviction policy allkeys%-lru", printed)
    end
    -- A script still follows the cluster's own redirects.
    local script = [[for n = 1, 9 do io.write(moonpost.redis.call("EVAL", "return 1", 1, "key" .. n)) end]]
    assert.equal(("1"):rep(9), shop:exec(script).stdout)
  end)
end)

describe("a vhost's limit on connections", function()
  it("is named, and waited out", function()
    local url = support.management.vhost {}
    local limit = "vhost-limits/" .. url:match "[^/]+$" .. "/max-connections"
    support.management.call("PUT", limit, { value = 0 })
    local worker = Shop.new({ env = { MOONPOST_AMQP_URL = url } }):spawn "run"
    worker:await "is unavailable: [^\n]*connection limit %(0%) is reached"
    support.management.call("DELETE", limit)
    worker:await "ready"
  end)
end)

describe("a handler's AMQP call that makes the broker close the connection", function()
  it("is a failed attempt, and nobody else notices", function()
    local shop = Shop.new {
      consumer = "retry = {},",
      handler = [[
        if msg.id == "bad" then
          -- RabbitMQ 3.10 closes the connection over the first, and 4.3 over the second.
          local _, refusal = pcall(moonpost.amqp.declare_exchange, "$APP.odd", { type = "odd" })
          moonpost.amqp.declare_queue("$APP.transient", { durable = false, arguments = { ["x-expires"] = 1000 } })
          error(refusal)
        end
        moonpost.amqp.declare_queue("$APP.copies")
        moonpost.amqp.publish { routing_key = "$APP.copies", body = msg.id }]],
    }
    local ids, lines = Shop.numbered(20)
    shop:ok "declare"
    shop:send "bad"
    shop:ok("send", "job", "--id-field", "n", { input = lines })
    local worker = shop:start()
    shop:expect("done", ids)
    assert.equal("bad", shop:failures(1)[1].id)
    assert.same({ 21, 20 }, { #shop:list "runs", (shop.broker:depth(shop.name .. ".copies")) })
    assert.not_matches("unavailable", worker:log())
  end)
end)

describe("a worker with few descriptors", function()
  local function start(shop, limit)
    local argv, options = shop:command "run"
    local worker =
      Process.start({ "sh", "-c", ('ulimit %s && exec "$@"'):format(limit), "sh", table.unpack(argv) }, options)
    worker:await "ready"
    return worker
  end

  it("raises its soft limit", function()
    local shop =
      Shop.new { handler = [[msg:write("RPUSH", "$APP:limit", io.popen("ulimit -n"):read "n" > 256 and 1 or 0)]] }
    start(shop, "-Sn 256")
    shop:send "a"
    shop:expect("limit", { "1" })
  end)

  it("keeps some for other consumers while one's HTTP calls hang", function()
    local web = outside.http()
    local shop = Shop.new {
      consumer = "concurrency = 300, retry = {},",
      handler = ('moonpost.http.get("%s/slow?fault=stall", { timeout = "1m" })'):format(web.url),
      routes = 'quick = { exchange = "$APP" }',
      consumers = ([[quick = { exchange = "$APP", bind = "quick", retry = {}, handler = function(msg)
        moonpost.http.get "%s/quick"
        msg:write("RPUSH", "$APP:quick", msg.id)
      end }]]):format(web.url),
    }
    start(shop, "-n 256")
    local ids, lines = Shop.numbered(300)
    shop:ok("send", "job", "--id-field", "n", { input = lines })
    shop:expect("runs", ids)
    shop:ok("send", "quick", "--id-field", "n", { input = lines })
    shop:expect("quick", ids)
    shop:failures(0)
  end)

  it("lives when a handler has taken them all, and charges no call that fails for that", function()
    local shop = Shop.new {
      consumer = "retry = {},",
      env = { MOONPOST_SMTP_URL = outside.smtp().url },
      handler = ([[
        if msg.id == "leak" then
          local files = {}
          repeat
            local file = io.open "/dev/null"
            files[#files + 1] = file
          until not file
          moonpost.state.files = files
          msg:step("first use of a script", function() end)
        elseif msg.id == "mail" and not moonpost.state.mailed then
          moonpost.state.mailed = true
          moonpost.mail.send { from = "a@example.org", to = "b@example.org", subject = "s", text = "t" }
        elseif msg.id == "call" and moonpost.state.files then
          local _, err = pcall(moonpost.http.get, "%s/")
          for _, file in ipairs(moonpost.state.files) do file:close() end
          moonpost.state.files = nil
          redis("RPUSH", "$APP:errors", err.message:match "all %%d+ file descriptors are in use")
          error(err)
        end]]):format(outside.http().url),
    }
    start(shop, "-n 256")
    shop:send "leak"
    shop:expect("done", { "leak" })
    shop:send "mail"
    shop:expect("done", { "leak", "mail" })
    shop:send "call"
    shop:expect("done", { "leak", "mail", "call" })
    shop:expect("errors", { "all 256 file descriptors are in use" })
  end)
end)

describe("a SIGHUP while app.lua first loads", function()
  it("lets the worker start, and then reload", function()
    local app = support.app [[
      io.stderr:write "loading\n"
      repeat local file <close> = io.open "go" until file
      return { name = "$APP", limits = { cpu = "30s" } }]]
    local worker = app:spawn "run"
    worker:await "loading"
    worker:signal "HUP"
    app:write("go", "")
    worker:await "ready"
    worker:await "generation=2"
  end)
end)
