local Shop = require "spec.e2e.shop"
local support = require "spec.support"

describe("a quorum queue whose leader stalls", function()
  it("reports two zeros, from which neither a worker nor `status` concludes anything", function()
    local broker = support.servers.rabbitmq()
    local env = { MOONPOST_AMQP_URL = broker.url, MOONPOST_REVIEW_INTERVAL = "300ms" }
    local shop = Shop.new { env = env, amqp_url = broker.url, consumer = "prefetch = 1", handler = "hold()" }
    local worker, queue = shop:start(), shop.name .. ".work"
    shop:publish("{}", { message_id = "running" })
    shop:publish("{}", { message_id = "ready" })
    shop:expect("runs", { "running" })

    assert(broker:ctl("eval", ("sys:suspend('%%2F_%s')."):format(queue)))
    for _ = 1, 8 do
      assert.same({ 0, 0 }, { shop.broker:depth(queue) })
    end
    local seen = shop:status().consumers[1]
    assert.same({ nil, true }, { seen.ready, seen.doubtful })
    assert(broker:ctl("eval", ("sys:resume('%%2F_%s')."):format(queue)))

    shop:release()
    shop:expect("done", { "running", "ready" })
    assert.equal(0, shop:status().consumers[1].duplicate)
    assert.not_matches("subscribing again", worker:log())
  end)
end)
