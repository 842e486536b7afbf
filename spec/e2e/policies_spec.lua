-- A real broker with policies, other defaults, streams and queues that change under a worker.

local Shop = require "spec.e2e.shop"
local eventually = require "spec.support.eventually"
local json = require("moonpost.native").json
local management = require "spec.support.management"

local FAIL_ONCE = 'assert(msg.attempt > 1, "not yet")'

local function new_shop(parts, amqp_url)
  parts.env = management.env()
  parts.env.MOONPOST_REVIEW_INTERVAL, parts.env.MOONPOST_AMQP_URL = "300ms", amqp_url or parts.env.MOONPOST_AMQP_URL
  parts.amqp_url = parts.env.MOONPOST_AMQP_URL
  return Shop.new(parts)
end

local function publish(shop, count, prefix)
  local ids = {}
  for number = 1, count do
    ids[number] = (prefix or "") .. number
    shop:publish("{}", { message_id = ids[number] })
  end
  return ids
end

-- The findings of one check, one a line, and the exit status.
local function doctor(shop, check, env)
  local result, lines = shop:run("doctor", "--json", { env = env }), {}
  for _, finding in ipairs(json.decode(result.stdout).findings) do
    local line = ("%s %s -> %s\n"):format(finding.level, finding.message, finding.advice)
    lines[#lines + 1] = finding.check == check and line or nil
  end
  return table.concat(lines), result.status
end

describe("a worker", function()
  it("keeps a wait queue and a paused consumer's queue from expiring", function()
    local shop = new_shop {
      consumer = 'retry = { "9s" }',
      handler = FAIL_ONCE,
      consumers = [[idle = {
        exchange = "$APP", bind = "job", handler = function(msg) msg:write("RPUSH", "$APP:idle", msg.id) end,
      }]],
    }
    management.policy(shop.name, { expires = 3000, ["delivery-limit"] = 2 })
    shop:ok("pause", "idle")
    shop:start()
    local ids = publish(shop, 10)
    shop:expect("done", ids)
    shop:ok("resume", "idle")
    shop:expect("idle", ids)
  end)

  it("keeps a paused ordered queue and its lock from expiring, and keeps its order", function()
    local shop = new_shop { consumer = 'ordered = true, key = function() return "one" end' }
    local function exists(name)
      return management.call("GET", "queues/%2F?page=1&columns=name&name=" .. name).filtered_count > 0
    end
    management.policy(shop.name, { expires = 3000 })
    shop:ok("pause", "work")
    shop:start()
    shop:start()
    local ids, probe = publish(shop, 10), shop.name .. ".unused"
    -- By the time two queues that nobody uses have expired one after the other, the others would have too.
    for _ = 1, 2 do
      shop.broker:call("queue.declare", { queue = probe, durable = true })
      eventually(function()
        return not exists(probe)
      end, "an unused queue to expire")
    end
    assert.is_true(exists(shop.name .. ".work.reader"))
    shop:ok("resume", "work")
    eventually(function()
      assert.same(ids, shop.redis("LRANGE", shop.name .. ":done", 0, -1))
    end)
  end)

  it("handles what comes after its queue was deleted and declared again at once", function()
    local shop = new_shop { consumer = 'retry = { "50ms" }', handler = FAIL_ONCE }
    shop:start()
    shop:expect("done", publish(shop, 20, "before"))
    shop.redis("DEL", shop.name .. ":done")
    local queue, arguments = shop.name .. ".work", { ["x-queue-type"] = "quorum", ["x-delivery-limit"] = 2000000000 }
    shop.broker:call("queue.delete", { queue = queue })
    shop.broker:call("queue.declare", { queue = queue, durable = true, arguments = arguments })
    shop.broker:call("queue.bind", { queue = queue, exchange = shop.name, routing_key = "job" })
    shop:expect("done", publish(shop, 20))
  end)

  it("refuses a stream by name, at the start and in a reload, and so does the doctor", function()
    local shop = new_shop {}
    local stream = shop.name .. ".log"
    shop.broker:call("queue.declare", { queue = stream, durable = true, arguments = { ["x-queue-type"] = "stream" } })
    shop:start()
    shop:edit { consumer = 'queue = "$APP.log", declare = false' }
    for _, command in ipairs { "run", "reload", "doctor" } do
      local result = shop:run(command, { timeout = 20 })
      assert.equal(1, result.status)
      assert.matches("queue " .. stream .. " is a stream", result.stdout .. result.stderr, 1, true)
    end
  end)

  it("makes a classic queue whatever the vhost's default, and takes one that was declared without a type", function()
    local url = management.vhost { default_queue_type = "quorum" }
    local shop = new_shop({ app = 'queue_type = "classic"' }, url)
    shop.broker:call("queue.declare", { queue = shop.name .. ".work", durable = true })
    shop:start()
    shop:expect("done", publish(shop, 1))
    local function type_of(purpose)
      return management.call("GET", ("queues/%s/%s.%s"):format(url:match "[^/]*$", shop.name, purpose)).type
    end
    assert.equal("classic", type_of "failed")
    assert.equal(type_of "work" == "quorum", doctor(shop, "topology"):find "warn .*without a type" ~= nil)
  end)

  it("moves waiting retries to a consumer's new queue, and shows the old one", function()
    local shop = new_shop { consumer = 'retry = { "6s" }', handler = FAIL_ONCE }
    shop:start()
    local ids = publish(shop, 50)
    shop:expect("runs", ids)
    shop:edit { consumer = 'retry = { "6s" }, queue = "$APP.second"', handler = FAIL_ONCE }
    shop:ok "reload"
    ids[51] = publish(shop, 1, "after")[1]
    shop:expect("done", ids)
    assert.equal(0, shop:status().consumers[1].duplicate)
    eventually(function()
      assert.matches(shop.name .. "%.work +0 +its messages are moved to queue", shop:ok("status").stdout)
    end)
    assert.matches("^note the app no longer has queue", (doctor(shop, "queues")))
  end)
end)

describe("the doctor", function()
  it("names each harmful policy, its queues and the harm", function()
    local shop = new_shop { consumer = 'retry = { "1m" }' }
    shop:ok "declare"
    management.policy(shop.name, { ["max-length"] = 7 }, { name = shop.name .. "outranked", priority = -1 })
    management.policy(
      shop.name,
      { ["max-length"] = 1000, overflow = "drop-head", expires = 60000 },
      { name = shop.name }
    )
    management.policy(shop.name .. "\\.work", { ["message-ttl"] = 30000, ["delivery-limit"] = 5 }, { operator = true })
    local found, status = doctor(shop, "policies")
    assert.equal(1, status)
    for _, pattern in ipairs {
      'fail policy "$APP" sets max%-length: 1000 on $APP.failed, $APP.work: a full queue drops',
      'fail policy "$APP" sets overflow: drop%-head on $APP.work.wait.1m: [^\n]*at most once[^\n]*retry_in = "ledger"',
      'warn policy "$APP" sets expires: 60000 on [^\n]*if no worker runs for 1m',
      "fail operator policy [^\n]* sets message%-ttl: 30000 on $APP.work: [^\n]*within 30s is dropped",
      "warn operator policy [^\n]* sets message%-ttl: 30000 on $APP.work.wait.1m: [^\n]*before they are due",
      "warn operator policy [^\n]* sets delivery%-limit: 5 on $APP.work: a message is dropped",
    } do
      assert.matches(shop:expand(pattern), found)
    end
    assert.not_matches("outranked", found)
  end)

  it("names a short consumer timeout", function()
    -- RabbitMQ 3.10 has no such policy.
    local by_policy = not management.call("GET", "overview").rabbitmq_version:find "^3%.10%."
    local shop = new_shop { consumer = by_policy and "" or 'arguments = { ["x-consumer-timeout"] = 60000 }' }
    if by_policy then
      management.policy(shop.name, { ["consumer-timeout"] = 60000 })
    end
    shop:ok "declare"
    assert.matches("^warn [^\n]*held one message for 1m[^\n]*raise it to 5m", (doctor(shop, "policies")))
  end)

  it("is content without a harmful policy, and says when it could not look", function()
    local shop = new_shop {}
    shop:ok "declare"
    management.policy(shop.name, { ["dead-letter-exchange"] = "graveyard" })
    local url = shop.env.MOONPOST_MANAGEMENT_URL
    assert.matches(
      "^ok no policy harms",
      (doctor(shop, "policies", { MOONPOST_MANAGEMENT_URL = url:gsub("//.*@", "//") }))
    )
    assert.matches("^note could not look", (doctor(shop, "policies", { MOONPOST_MANAGEMENT_URL = false })))
    local found = doctor(shop, "policies", { MOONPOST_MANAGEMENT_URL = url:gsub(":guest@", ":sesame@") })
    assert.matches("^warn could not look[^\n]*401", found)
    assert.not_matches("sesame", found)
    assert.matches(
      '^warn could not look[^\n]*"http://"',
      (doctor(shop, "policies", { MOONPOST_MANAGEMENT_URL = "mq" }))
    )
  end)
end)
