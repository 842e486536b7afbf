local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

local function ask(t, ...)
  local arguments = table.pack(...)
  return t:run(function()
    return select(2, pcall(moonpost.request, "order", table.unpack(arguments, 1, arguments.n)))
  end)
end

local function echo(msg)
  msg:reply(msg.data.reply)
end

describe("moonpost.request", function()
  it("returns a table as data, and a string as it is", function()
    local t = shop.start(echo)
    assert.same({ { n = 1 }, "42" }, { ask(t, { reply = { n = 1 } }), ask(t, { reply = "42" }) })
  end)

  it("gives each of several callers its own reply, through retries and waits", function()
    local t = shop.start(function(msg)
      assert(msg.attempt > 1 or msg.data.reply ~= 1)
      msg:sleep("think", 4 - msg.data.reply .. "s")
      echo(msg)
    end)
    local replies = t:run(function()
      local calls = {}
      for index = 1, 3 do
        calls[index] = moonpost.spawn(moonpost.request, "order", { reply = index }, { timeout = "1m" })
      end
      return { calls[1]:join(), calls[2]:join(), calls[3]:join() }
    end)
    assert.same({ 1, 2, 3 }, replies)
  end)

  it("raises at the timeout as uncertain, and drops the late reply", function()
    local t = shop.start(function(msg)
      moonpost.sleep(msg.data.takes)
      echo(msg)
    end)
    local err = ask(t, { reply = 1, takes = "3s" }, { timeout = "2s" })
    assert.same({ "timeout", true }, { err.code, err.uncertain })
    assert.matches('no reply on route "order" within 2s', err.message)
    assert.equal(2, ask(t, { reply = 2, takes = "3s" }))
  end)

  it("sends nothing while RabbitMQ is away, and works again after that", function()
    local t = shop.start(echo)
    assert.equal(1, ask(t, { reply = 1 }))
    t:down "rabbitmq"
    t:drain()
    assert.equal("unavailable", ask(t, { reply = 2 }).code)
    t:up "rabbitmq"
    assert.same({ 3, 2 }, { ask(t, { reply = 3 }), #t:sent "order" })
  end)

  it("names an option that it does not know", function()
    assert.matches("timout.*timeout", ask(shop.start(echo), {}, { timout = "1s" }).message)
  end)
end)
