local Load = require "spec.faults.load"
local clusters = require "spec.topologies.clusters"
local new_probe = require "spec.faults.probe"
local support = require "spec.support"

describe("a Redis ACL user", function()
  local server, admin
  before_each(function()
    server = support.servers.redis { password = "root" }
    admin = support.redis(server.url)
  end)

  -- The user has the permissions that the manual gives, with these changes.
  local function user(name, ...)
    local rules = assert(support.read("docs/servers.md"):match "ACL SETUSER moonpost (.-)\n```")
    local words = { "ACL", "SETUSER", "moonpost" }
    for word in rules:gsub("shop", name):gsub("PASSWORD", "p@ss/word"):gmatch "%S+" do
      words[#words + 1] = word
    end
    admin(table.unpack(table.move({ ... }, 1, select("#", ...), #words + 1, words)))
    return ("redis://moonpost:p%%40ss%%2Fword@127.0.0.1:%d"):format(server.port)
  end

  it("with the documented permissions can do all that Moonpost does", function()
    local load = Load.new {
      env = { MOONPOST_REDIS_URL = server.url .. "/2" },
      redis = function()
        return server.url .. "/2"
      end,
    }
    local app = load.app
    app.env.MOONPOST_REDIS_URL = user(app.name, "+bitfield", "~" .. app.name .. ":commits") .. "/2"
    load:worker()
    load:sender()
    load:release(1000)
    assert.is_true(load:settle(nil, 30))
    local tally = load:tally()
    assert.same({ 999, 1 }, { tally.committed, tally.rejected })
    app:exec [[moonpost.send("job", {}, { id = "x", delay = "1h" }); assert(moonpost.cancel("job", "x"))]]
    app:ok("failed", "show", "1000")
    app:ok("pause", "work")
    app:ok("failed", "replay", "1000")
    app:ok("resume", "work")
    app:ok "reload"
    support.eventually(function()
      app:ok("failed", "discard", "1000")
    end)
    app:run("trace", "1")
    for _, denial in ipairs(admin("ACL", "LOG", 100)) do
      assert.matches("^config", denial[8])
    end
  end)

  it("with a wrong password is refused at the start, and the password is not shown", function()
    local probe = new_probe { redis = user("any"):gsub("word@", "wrong@") }
    local result = probe.app:run "run"
    assert.equal(1, result.status)
    assert.matches("refused the login: WRONGPASS", result.stderr)
    assert.not_matches("wrong", result.stderr)
  end)

  it("that may not run scripts, or use the app's keys, is refused at the start", function()
    local probe = new_probe()
    for _, change in ipairs { "-evalsha", "-script", "resetkeys" } do
      admin("SCRIPT", "FLUSH")
      local result = probe.app:run("run", { env = { MOONPOST_REDIS_URL = user(probe.name, change) } })
      admin("ACL", "DELUSER", "moonpost")
      assert.equal(1, result.status)
      assert.matches("NOPERM", result.stderr)
    end
  end)

  it("that lacks a command which a commit needs is refused at the start, before half of one is written", function()
    local probe = new_probe()
    local result = probe.app:run("run", { env = { MOONPOST_REDIS_URL = user(probe.name, "-hincrby") }, timeout = 20 })
    assert.equal(1, result.status)
    assert.matches("HINCRBY", result.stderr)
  end)
end)

describe("a secret in a file", function()
  it("is read as people save it, and never logged", function()
    local server = support.servers.redis { password = "hush-hush" }
    local probe = new_probe { redis = server.url }
    local worker = probe.app:start("--log-level", "debug", {
      env = {
        MOONPOST_AMQP_URL = false,
        MOONPOST_REDIS_URL = false,
        MOONPOST_AMQP_URL_FILE = probe.app:write("amqp", support.servers.amqp_url() .. "\n"),
        MOONPOST_REDIS_URL_FILE = probe.app:write("redis", "\xEF\xBB\xBF" .. server.url .. "\r\n\r\n"),
      },
    })
    probe:publish "one"
    probe:await_commits "one"
    server:kill()
    worker:await "is unavailable"
    assert.not_matches("hush", worker:log())
  end)

  it("that is missing is named", function()
    local result = new_probe({ redis = false }).app:run("run", { env = { MOONPOST_REDIS_URL_FILE = "absent" } })
    assert.equal(1, result.status)
    assert.matches("MOONPOST_REDIS_URL_FILE: absent: No such file", result.stderr)
  end)
end)

describe("several addresses", function()
  it("of brokers are tried in turn, at the start and after a cut", function()
    local probe, url = new_probe(), support.servers.amqp_url()
    local links = { support.proxy(url), support.proxy(url) }
    links[1]:cut()
    local worker = probe:start { MOONPOST_AMQP_URL = clusters.urls(links) }
    links[2]:cut()
    links[1]:restore()
    probe:publish "one"
    probe:await_commits "one"
    probe:finish(worker)
  end)

  it("of which one is away do not hide that another refuses the login", function()
    local servers = { AMQP = support.servers.amqp_url(), REDIS = support.servers.redis({ password = "right" }).url }
    for kind, url in pairs(servers) do
      local dead = support.proxy(url)
      dead:cut()
      local urls = (url .. "," .. dead.url):gsub(":%a+@", ":wrong@")
      -- The first broker to be tried is picked by chance.
      for _ = 1, 4 do
        local result = new_probe().app:run("run", { env = { [("MOONPOST_%s_URL"):format(kind)] = urls }, timeout = 20 })
        assert.matches("refused the login", result.stderr)
      end
    end
  end)

  it("of a primary and its replica lead to the one that takes writes", function()
    local primary = clusters.redis()
    local replica, probe = clusters.replica(primary.port), new_probe { redis = primary.url }
    local worker = probe:start { MOONPOST_REDIS_URL = clusters.urls { replica, primary } }
    probe:publish("one", '{"ask":true}')
    probe:await_commits "one"
    probe:finish(worker)
  end)

  it("of sentinels lead to the primary, whichever URL has the options", function()
    local primary = support.servers.redis { password = "data" }
    local config = { ("sentinel monitor main 127.0.0.1 %d 1"):format(primary.port), "sentinel auth-pass main data" }
    local sentinel = support.servers.redis { sentinel = true, password = "watch", config = config }
    local dead, probe = support.proxy(sentinel.url), new_probe { redis = primary.url .. "/1" }
    dead:cut()
    local urls = "redis://127.0.0.1:%d,redis://:data@127.0.0.1:%d/1?sentinel=%s&sentinel_password=watch"
    local worker = probe:start { MOONPOST_REDIS_URL = urls:format(dead.port, sentinel.port, "main") }
    probe:publish "one"
    probe:await_commits "one"
    probe:finish(worker)
    local env = { MOONPOST_REDIS_URL = urls:format(dead.port, sentinel.port, "mian") }
    assert.matches("knows no primary", probe.app:spawn("run", { env = env }):await "[^\n]*mian[^\n]*")
  end)
end)

describe("replicas=1", function()
  it("holds back a send and an ack until a replica has the write", function()
    local primary = clusters.redis()
    local replica, link = clusters.replica(primary.port), support.proxy(support.servers.amqp_url())
    local probe = new_probe { redis = primary.url .. "?replicas=1", app = 'server_timeout = "1500ms"' }
    local worker = probe:start { MOONPOST_AMQP_URL = link.url }
    probe:publish("held", '{"hold":"gate"}')
    probe:await_runs(1)
    replica:signal "STOP"
    probe:let_go "gate"
    worker:await "fewer than 1 replica"
    local result = probe.app:run("exec", probe.app:script [[moonpost.send("job", {}, { delay = "1h" })]])
    assert.equal(1, result.status)
    assert.matches("fewer than 1 replica", result.stderr)
    link:cut()
    probe:await_ready(1)
    assert.not_matches("the server is back[^\n]*link=ledger", worker:log())
    link:restore()
    replica:signal "CONT"
    probe:await_ready(0)
    probe.app:ok("send", "job", "{}", "--id", "after")
    probe:await_commits("held", "after")
    assert.equal(1, probe:runs "held")
  end)
end)
