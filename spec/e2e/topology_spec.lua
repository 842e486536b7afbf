local Shop = require "spec.e2e.shop"
local support = require "spec.support"

describe("the topology", function()
  it("is created ahead by `declare`, wait queues included", function()
    local shop = Shop.new { consumer = 'retry = { "30s" }' }
    assert.equal(5, #shop:json("declare", "--json").declared)
    for _, queue in ipairs { ".work", ".work.wait.30s", ".failed" } do
      assert.same({ 0, 0 }, { shop.broker:depth(shop.name .. queue) })
    end
    shop:publish "routed"
  end)

  it("names a queue that exists with other arguments, and leaves it alone", function()
    local shop = Shop.new()
    local queue = shop.name .. ".work"
    shop.broker:call("queue.declare", { queue = queue, durable = true })
    shop.broker:publish("", queue, "precious")
    for _, command in ipairs { "run", "declare" } do
      local result = shop:run(command)
      assert.equal(1, result.status)
      assert.matches("queue " .. queue .. ": .*'x%-%l+%-%l+'.*other arguments", result.stderr)
    end
    assert.equal("precious", shop.broker:get(queue).body)
  end)

  local removals = {
    queue = function(name)
      return "queue.delete", { queue = name .. ".work" }
    end,
    binding = function(name)
      return "queue.unbind", { queue = name .. ".work", exchange = name, routing_key = "job" }
    end,
    exchange = function(name)
      return "exchange.delete", { exchange = name }
    end,
  }
  for _, what in ipairs { "queue", "binding", "exchange" } do
    it("is put back when an operator removes the " .. what .. " under a live worker", function()
      local shop = Shop.new { route = 'retry = { "200ms", "1s", "2s", "4s", "8s" }' }
      -- The worker itself sends, since any command that starts afterwards would declare everything again.
      local script = shop:script [[
        while moonpost.redis.call("EXISTS", "$APP:released") == 0 do moonpost.sleep "10ms" end
        moonpost.send("job", {}, { id = "after" })
        moonpost.sleep "2m"
      ]]
      shop:spawn("exec", "--roles", "producer,consumer,scanner", script)
      support.eventually(function()
        return select(2, shop.broker:depth(shop.name .. ".work")) == 1
      end)
      shop.broker:call(removals[what](shop.name))
      shop:release()
      shop:expect("done", { "after" })
    end)
  end

  it("gets its wait queue and failed queue back, with no message lost", function()
    local shop = Shop.new { consumer = 'retry = { "50ms" }', handler = 'error "boom"' }
    shop:start()
    shop:publish("{}", { message_id = "a" })
    shop:failures(1)
    for _, queue in ipairs { ".work.wait.50ms", ".failed" } do
      shop.broker:call("queue.delete", { queue = shop.name .. queue })
    end
    shop:publish("{}", { message_id = "b" })
    shop:failures(2)
    shop:expect("runs", { "a", "a", "b", "b" })
  end)
end)
