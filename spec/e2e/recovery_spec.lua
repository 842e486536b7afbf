local Shop = require "spec.e2e.shop"
local support = require "spec.support"

describe("a worker", function()
  it("that is killed mid-handler loses nothing, and nothing is committed twice", function()
    local shop = Shop.new { consumer = 'lease = "1s", retry = {}', handler = "if msg.data.n > 20 then hold() end" }
    local ids, lines = Shop.numbered(40)
    local doomed = shop:start()
    shop:ok("send", "job", "--id-field", "n", { input = lines })
    shop:expect("runs", ids)
    doomed:kill()
    assert.is_true(#shop:list "done" <= 20)
    shop:release()
    local heir = shop:start()
    shop:expect("done", ids)
    shop:finish(heir)
  end)

  it("finishes what runs on SIGTERM, takes no more, and exits 0", function()
    local shop = Shop.new { consumer = "concurrency = 1", handler = "hold()" }
    local worker = shop:start()
    shop:send "a"
    shop:send "b"
    shop:expect("runs", { "a" })
    worker:signal "TERM"
    worker:await "stopping"
    shop:release()
    assert.equal(0, worker:wait())
    shop:expect("done", { "a" })
    shop:expect("runs", { "a" })
    shop:start()
    shop:expect("done", { "a", "b" })
  end)

  it("gives up a handler at the shutdown deadline, at no cost to the message", function()
    local shop = Shop.new { consumer = "retry = {}", handler = "hold()", app = 'shutdown = "100ms"' }
    local worker = shop:start()
    shop:send "a"
    shop:expect("runs", { "a" })
    assert.equal(0, worker:stop())
    shop:release()
    shop:start()
    shop:expect("done", { "a" })
  end)

  for _, variable in ipairs { "AMQP", "REDIS" } do
    it("spends no attempt while the link to " .. variable .. " is cut, and resumes unaided", function()
      local link = support.proxy(support.servers[variable:lower() .. "_url"]())
      local shop = Shop.new { consumer = "retry = {}", handler = "hold()", app = 'server_timeout = "500ms"' }
      local worker = shop:start { env = { ["MOONPOST_" .. variable .. "_URL"] = link.url } }
      shop:send "before"
      shop:expect("runs", { "before" })
      link:cut()
      worker:await "warn"
      shop:send "during"
      shop:release()
      link:restore()
      shop:expect("done", { "before", "during" })
      shop:failures(0)
    end)
  end
end)
