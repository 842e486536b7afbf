local Shop = require "spec.e2e.shop"
local support = require "spec.support"

describe("a producer that is killed before the broker has its messages", function()
  it("leaves them to a scanner", function()
    local shop, link = Shop.new(), support.proxy(support.servers.amqp_url())
    local script = shop:script [[
      moonpost.log.info "connected"
      while moonpost.redis.call("EXISTS", "$APP:released") == 0 do moonpost.sleep "10ms" end
      for n = 1, 50 do moonpost.send("job", {}, { id = n }) end
      local together = {}
      for n = 51, 400 do together[n - 50] = moonpost.spawn(function() moonpost.send("job", {}, { id = n }) end) end
      for _, sender in ipairs(together) do sender:join() end
      moonpost.log.info "all accepted"
      moonpost.sleep "2m"
    ]]
    local producer = shop:spawn("exec", script, { env = { MOONPOST_AMQP_URL = link.url } })
    producer:await "connected"
    link:silence "up"
    shop:release()
    producer:await "all accepted"
    producer:kill()
    link:cut()
    assert.same({ 0, 400 }, { shop.broker:depth(shop.name .. ".work"), shop:status().outbox.records })
    assert.is_true(shop.redis("HLEN", ("{%s:0}:outbox"):format(shop.name)) < 400, "no sends share a record")
    for _, id in ipairs { "50", "51", "400" } do
      assert.equal(1, #shop:json("trace", id, "--json").outbox)
    end

    local worker = shop:start()
    shop:expect("done", (Shop.numbered(400)))
    shop:finish(worker)
  end)
end)
