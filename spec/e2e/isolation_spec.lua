-- Consumers that share a process, or a broker with a delivery limit, on real servers.

local Shop = require "spec.e2e.shop"
local support = require "spec.support"

local function send(shop, route, count)
  local ids, lines = Shop.numbered(count)
  shop:ok("send", route, "--id-field", "n", { input = lines })
  return ids
end

local function neighbour(handler, keys)
  return ('bad = { exchange = "$APP", bind = "bad", %s handler = function(msg) %s end },'):format(keys or "", handler)
end

local BAD_ROUTE = 'bad = { exchange = "$APP" }'

describe("under a policy with a delivery limit", function()
  local function limited(parts)
    parts.env = support.management.env()
    parts.amqp_url = parts.env.MOONPOST_AMQP_URL
    local shop = Shop.new(parts)
    support.management.policy(shop.name, { ["delivery-limit"] = 1 })
    return shop
  end

  it("a breaker that stays open loses nothing", function()
    local shop = limited {
      handler = 'assert(redis("EXISTS", "$APP:released") == 1, "down")',
      consumer = 'breaker = { failures = 3, cooldown = "1100ms" }, retry = { "0s", "0s", "0s" }',
    }
    local worker = shop:start()
    local ids = send(shop, "job", 100)
    worker:await "attempt not counted.*attempt not counted.*attempt not counted"
    shop:release()
    shop:expect("done", ids)
  end)

  it("pauses and stops lose nothing", function()
    local shop = limited { handler = "hold()", consumer = "concurrency = 2, prefetch = 20", app = 'shutdown = "0s"' }
    local ids = send(shop, "job", 20)
    for round = 1, 3 do
      local worker = shop:start()
      support.eventually(function()
        return #shop:list "runs" == 2 * round
      end)
      shop:ok("pause", "work")
      shop:ok("resume", "work")
      assert.equal(0, worker:stop())
    end
    shop:release()
    shop:start()
    shop:expect("done", ids)
  end)
end)

describe("a neighbour", function()
  for how, handler in pairs { ["at once"] = "", ["after a wait"] = 'moonpost.sleep "1ms"' } do
    it(("that spins %s is slowed, and times out nobody"):format(how), function()
      local shop = Shop.new {
        routes = BAD_ROUTE,
        consumers = neighbour(handler .. " while true do end"),
        handler = 'for _ = 1, 3 do redis "PING" end',
        consumer = 'retry = {}, timeout = "2s"',
        app = 'limits = { cpu = "500ms" }, shutdown = "0s"',
      }
      send(shop, "bad", 100)
      local ids, worker = send(shop, "job", 200), shop:start()
      shop:expect("done", ids)
      assert.is_true(select(2, worker:log():gsub("used the CPU", "")) < 50)
      worker:kill()
    end)
  end

  it("that holds all the memory is the only one to be charged", function()
    local shop = Shop.new {
      routes = BAD_ROUTE,
      consumers = neighbour(
        [[local kept = {}
          pcall(function() while true do kept[#kept + 1] = ("x"):rep(100000) .. #kept end end)
          kept[#kept] = nil
          redis("SET", "$APP:full", 1)
          while redis("LLEN", "$APP:runs") == 0 do moonpost.sleep "10ms" end
          moonpost.sleep "100ms"
          return ("y"):rep(1000000)]],
        "retry = {},"
      ),
      handler = 'local _ = ("z"):rep(2000000)',
      consumer = "retry = {}",
      app = 'limits = { memory = "32MiB" }',
    }
    shop:start()
    send(shop, "bad", 1)
    support.eventually(function()
      return shop.redis("EXISTS", shop.name .. ":full") == 1
    end)
    shop:expect("done", send(shop, "job", 10))
  end)
end)

it("a message without an id keeps its step through kill -9", function()
  local shop = Shop.new {
    handler = [[msg:step("charge", function(key) redis("RPUSH", "$APP:keys", key) end)
      redis("SET", "$APP:at", 1)
      hold()]],
    consumer = 'lease = "1s"',
  }
  local worker = shop:start()
  shop:publish "{}"
  support.eventually(function()
    return shop.redis("EXISTS", shop.name .. ":at") == 1
  end)
  worker:kill()
  shop:release()
  worker = shop:start()
  shop:expect("done", { shop:list("runs")[1] })
  assert.equal(1, #shop:list "keys")
  shop:finish(worker)
  assert.same({}, shop.redis("KEYS", "{" .. shop.name .. ":0}:[cn][lo][at][ie]*"))
end)
