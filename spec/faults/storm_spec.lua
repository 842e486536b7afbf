local Load = require "spec.faults.load"
local storm = require "spec.faults.storm"
local support = require "spec.support"

describe("a short storm of real faults", function()
  it(
    "loses no message, commits none twice, charges no attempt, and keeps the promises of keys and workflows",
    function()
      local only = {}
      for _, name in ipairs {
        "kill -9 worker",
        "kill -9 sender",
        "SIGSTOP worker",
        "kill -9 Redis",
        "kill -9 RabbitMQ",
        "lose AMQP replies",
        "lose Redis replies",
      } do
        only[name] = true
      end
      local tally = storm { messages = 10000, faults = 7, seed = 3, only = only }
      assert.same({}, tally.examples)
      assert.same({ false, 7, 10000 }, { tally.stuck, tally.faults, tally.accepted })
      assert.same({ 9990, 10 }, { tally.committed, tally.rejected })
      assert.is_true(tally.keys.sent > 20 and tally.keys.bursts > 0 and tally.keys.at_once > 0)
      assert.is_true(tally.checkout.served > 10 and tally.checkout.served < tally.checkout.orders)
    end
  )
end)

describe("the storm's tally", function()
  it("sees a message taken off its queue as lost, and one whose done mark is deleted as committed twice", function()
    local load, redis = Load.new { redis = support.servers.redis_url }, support.redis()
    local name = load.app.name
    load:sender()
    load:release(1)
    load:await_accepted(1)
    support.eventually(function()
      return support.amqp():get(name .. ".work")
    end, "the first message")
    load:worker()
    load:release(9)
    support.eventually(function()
      assert.equal(9, load:count().committed)
    end)
    for _, slice in ipairs(redis("ZRANGE", ("{%s:0}:slices:work"):format(name), 0, -1)) do
      redis("DEL", ("{%s:0}:done:work:%s"):format(name, slice))
    end
    load.app:ok("send", "job", '{"number":7}', "--id", "7")
    support.eventually(function()
      local tally = load:count()
      assert.same({ 10, 8, 1, 1, 1 }, { tally.accepted, tally.committed, tally.lost, tally.doubled, tally.repeated })
    end)
  end)
end)
