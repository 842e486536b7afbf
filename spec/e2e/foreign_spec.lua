local Shop = require "spec.e2e.shop"
local support = require "spec.support"

-- Debian's own, which sees Debian's packages.
local PYTHON = "/usr/bin/python3"

local function run(program, file, place, options)
  local result = support.run({ program, "spec/e2e/foreign/" .. file, support.servers.amqp_url(), place }, options)
  assert.equal(0, result.status, result.stderr)
end

local function await_duplicates(worker, count)
  support.eventually(function()
    return select(2, worker:log():gsub("dropped as a duplicate", "")) == count
  end, "the duplicates")
end

describe("another system's client", function()
  it("Celery reaches a handler once with each task, and a pickle is refused by name", function()
    local shop = Shop.new {
      consumer = 'envelope = "celery", declare = false',
      handler = [[
        local call = msg.data
        msg:write("SADD", "$APP:calls", ("%s(%d, name=%s)"):format(call.task, call.args[1], call.kwargs.name))
      ]],
    }
    run(PYTHON, "celery_producer.py", shop.name .. ".work")
    local worker = shop:start("--log-level", "debug")
    shop:expect("done", { "plain", "zipped", "old" })
    local failure = shop:failures(1)[1]
    await_duplicates(worker, 3)
    shop:finish(worker)
    shop:expect("runs", { "plain", "zipped", "old", "pickled" })
    assert.same({ "shop.thank(7, name=Zoë)" }, shop.redis("SMEMBERS", shop.name .. ":calls"))
    assert.equal("pickled", failure.id)
    assert.matches("application/x-python-serialize", failure.error, 1, true)
  end)

  it("the CloudEvents SDK reaches a handler once with each event, in either mode", function()
    local shop = Shop.new {
      consumer = 'envelope = "cloudevents"',
      handler = 'msg:write("SADD", "$APP:events", msg.envelope.type .. " " .. (msg.data.name or msg.data))',
    }
    local worker = shop:start("--log-level", "debug")
    local env = { NODE_PATH = "build/interop/node_modules:build/tools/events/node_modules" }
    run("node", "cloudevents.js", shop.name, { env = env })
    shop:expect("done", { "structured", "bytes", "binary", "kafka" })
    await_duplicates(worker, 4)
    shop:finish(worker)
    assert.same({ 4, { "paid Zoë" } }, { #shop:list "runs", shop.redis("SMEMBERS", shop.name .. ":events") })
    assert.equal("done", shop:json("trace", "binary", "--routing-key", "/shop", "--json").consumers[1].status)
  end)

  it("a pika caller gets one reply to each call, and one that has gone leaves no record", function()
    local shop = Shop.new {
      handler = [[
        if msg.id ~= "raw" then
          return msg:reply { n = 2 * msg.data.n }
        end
        local asked = msg.properties
        local properties = { correlation_id = asked.correlation_id }
        moonpost.amqp.publish { routing_key = asked.reply_to, body = "raw", properties = properties }
      ]],
    }
    local worker = shop:start()
    local caller = support.start { PYTHON, "spec/e2e/foreign/rpc_caller.py", support.servers.amqp_url(), shop.name }
    caller:await "answered"
    shop:expect("done", { "direct", "raw", "queue", "gone" })
    worker:await "a reply was dropped"
    shop:finish(worker)
    assert.equal(0, caller:stop())
    assert.equal('answered\ndirect {"n":42}\nqueue {"n":42}\nraw raw\n', caller:output())
    assert.same({ 4, {} }, { #shop:list "runs", shop:json("failed", "list", "--json") })
  end)
end)
