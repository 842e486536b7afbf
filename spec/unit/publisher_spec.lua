local Link = require "moonpost.clients.link"
local Publisher = require "moonpost.clients.amqp.publisher"
local support = require "spec.support"
local task = require "moonpost.async.task"

local function nothing() end

describe("the publisher", function()
  it("leaves a channel that has nacked, and closes it once its last message is confirmed", function()
    local loop, channels, outcomes = task.current().loop, {}, {}
    local connection, amqp = { loop = loop, socket = {} }, { link = Link.new(loop, {}, "publish") }
    function connection.socket.publish(_, number, _, _, _, body)
      table.insert(channels[number], body)
      return true
    end
    function connection.channel()
      local channel = { number = #channels + 1, connection = connection, post = nothing }
      function channel.close()
        channel.closed = { code = "unavailable" }
        channel.on_close(channel.closed)
      end
      channels[channel.number] = channel
      return channel
    end
    amqp.connection = connection
    function amqp.connected()
      return not amqp.closed
    end
    local publisher = Publisher.new(loop, amqp, { prepare = nothing, on_refused = nothing }, 1000)
    local function publish(body)
      publisher:publish({ { body = body } }, function(_, outcome)
        outcomes[body] = outcome
      end)
    end
    publisher:start()
    support.eventually(function()
      return publisher:usable()
    end)

    publish "nacked"
    publish "slow"
    channels[1].on_confirm(1, false, false)
    support.eventually(function()
      publish "later"
      return channels[2]
    end, "another channel", 10)
    assert.same({ "later" }, { table.unpack(channels[2]) })
    assert.is_nil(channels[1].closed)
    channels[1].on_confirm(#channels[1], true, true)
    assert.is_truthy(channels[1].closed)
    assert.same({ "refused", "confirmed", true }, { outcomes.nacked, outcomes.slow, publisher:usable() })
    amqp.closed = true
    channels[2].close()
  end)
end)
