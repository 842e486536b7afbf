local new_probe = require "spec.faults.probe"
local support = require "spec.support"

-- Each begins an outage, and returns what ends it. `says` is what the worker then logs.
local OUTAGES = {
  {
    name = "frozen",
    says = "no answer for",
    begin = function(server)
      server:signal "STOP"
      return function()
        server:signal "CONT"
      end
    end,
  },
  {
    name = "loading",
    says = "LOADING",
    begin = function(server, redis)
      redis("EVAL", "for n = 1, 3000 do redis.call('SET', n, string.rep('x', 1100)) end", 0)
      redis "SAVE"
      table.insert(server.options.config, "key-load-delay 20000")
      server:kill()
      assert(server:launch())
      return function()
        support.redis(server.url)("CONFIG", "SET", "key-load-delay", 0)
      end
    end,
  },
  {
    name = "full",
    says = "OOM",
    begin = function(_, redis)
      redis("CONFIG", "SET", "maxmemory", 1)
      return function()
        redis("CONFIG", "SET", "maxmemory", 0)
      end
    end,
  },
  {
    name = "a replica",
    says = "READONLY",
    begin = function(server, redis)
      local nowhere = support.proxy(server.url)
      nowhere:cut()
      redis("REPLICAOF", "127.0.0.1", nowhere.port)
      return function()
        redis("REPLICAOF", "NO", "ONE")
      end
    end,
  },
}

describe("a Redis", function()
  for _, outage in ipairs(OUTAGES) do
    it(("that is %s gets no message acked or charged, and is logged in to again"):format(outage.name), function()
      local config = { "appendonly no", "rdbcompression no", "loading-process-events-interval-bytes 1024" }
      local server = support.servers.redis { password = "secret", config = config }
      local url, link = server.url .. "/3", support.proxy(support.servers.amqp_url())
      local probe = new_probe { redis = url, app = 'server_timeout = "300ms"' }
      local worker = probe:start { MOONPOST_AMQP_URL = link.url }
      probe:publish("committing", '{"hold":"gate"}')
      probe:publish("asking", '{"hold":"gate","ask":true}')
      probe:await_runs(2)

      local finish = outage.begin(server, support.redis(url))
      probe:let_go "gate"
      probe:publish "arriving"
      worker:await(outage.says .. "[^\n]*link=ledger")
      worker:await "unavailable[^\n]*link=redis.call"
      link:cut()
      probe:await_ready(3)
      link:restore()
      assert.equal(0, probe:runs "arriving")
      if outage.name == "full" or outage.name == "a replica" then
        assert.same({ {}, {} }, { probe:commits(), support.redis(url)("KEYS", "*:done:*") })
        assert.not_matches("the server is back[^\n]*link=ledger", worker:log())
      end

      finish()
      probe:await_commits("committing", "asking", "arriving")
      probe:finish(worker)
      assert.same({ 1, 1 }, { probe:runs "committing", probe:runs "arriving" })
      assert.equal(0, support.redis(server.url) "DBSIZE")
    end)
  end
end)

describe("a Redis that can forget", function()
  local function start_log(...)
    local probe = new_probe { redis = support.servers.redis({ config = { ... } }).url }
    local worker = probe:start()
    probe:publish "one"
    probe:await_commits "one"
    assert.equal(0, worker:stop())
    return worker:log()
  end

  it("gets a warning at the start, although CONFIG is denied", function()
    local log = start_log("appendonly no", "maxmemory-policy allkeys-lru", "user default on nopass ~* +@all -config")
    assert.matches("warn [^\n]*no append%-only file[^\n]*appendonly yes", log)
    assert.matches("allkeys%-lru[^\n]*maxmemory%-policy noeviction", log)
  end)

  it("is the only kind that gets one, and denying CONFIG and INFO does no harm", function()
    assert.not_matches("warn", start_log())
    assert.not_matches("error", start_log "user default on nopass ~* +@all -config -info")
  end)
end)
