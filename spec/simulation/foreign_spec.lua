local simulation = require "moonpost.simulation"

describe("a consumer with an envelope that replies", function()
  it("keeps the promises under faults, and answers each call that it has done", function()
    local work = {
      exchange = "orders",
      bind = "order",
      envelope = "masstransit",
      validate = function(data)
        return data.n < 3, "too many"
      end,
      handler = function(msg)
        msg:write("INCR", "done:" .. msg.id)
        msg:reply(msg.data)
      end,
    }
    simulation.run {
      seeds = 10,
      app = { name = "shop", routes = { order = { exchange = "orders" } }, consumers = { work = work } },
      workload = function(sim)
        for _, n in ipairs { 1, 2, 1, 3 } do
          local properties = { reply_to = "gone", correlation_id = "call " .. n }
          sim:send("order", { messageId = "m" .. n, message = { n = n } }, { properties = properties })
        end
      end,
      invariants = {
        ["each call that is done has one answer"] = function(sim)
          local answers = {}
          for _, reply in ipairs(sim:replies "gone") do
            answers[reply.data.n] = answers[reply.data.n] or reply.id
            assert.equal(answers[reply.data.n], reply.id)
          end
          for n = 1, 3 do
            assert.equal(sim.redis:call("GET", "done:m" .. n) == "1", answers[n] ~= nil)
          end
        end,
      },
    }
  end)
end)
