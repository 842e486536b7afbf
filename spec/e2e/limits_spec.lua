-- Input far past each limit, given to a program whose memory and CPU time are capped from outside.

local Shop = require "spec.e2e.shop"
local support = require "spec.support"

-- The sanitizers reserve terabytes of addresses, so their build gets only the cap on time.
local CAPS = support.asan and "ulimit -t 30" or "ulimit -t 10 && ulimit -d 262144"

local function capped(shop, script, ...)
  local argv, options = shop:command(...)
  return support.start({ "sh", "-c", CAPS .. " && " .. script, "sh", table.unpack(argv) }, options)
end

local function work(shop)
  local worker = capped(shop, 'exec "$@"', "run")
  worker:await "%f[%w]ready%f[%W]"
  return worker
end

local function nested(depth)
  local value = {}
  for _ = 2, depth do
    value = { a = value }
  end
  return value
end

-- The messages "1", "2" and so on have failed for these reasons, and the worker goes on.
local function refused(shop, worker, reasons)
  shop:send "good"
  for index, failure in ipairs(shop:failures(#reasons)) do
    assert.matches(reasons[index], failure.error)
  end
  shop:expect("done", { "good" })
  shop:finish(worker)
end

describe("under a cap on memory and time", function()
  it("a worker stores a gzip bomb, deep JSON, deep headers and too many objects", function()
    local shop = Shop.new { handler = "return msg.data, msg.headers" }
    local worker = work(shop)
    local megabyte = support.run({ "gzip" }, { input = (" "):rep(1 << 20) }).stdout
    shop:publish(megabyte:rep(1024), { message_id = "1", content_encoding = "gzip" })
    shop:publish(("["):rep(1 << 20), { message_id = "2" })
    local deep =
      assert(require("moonpost.native").amqp.encode_properties({ message_id = "3", headers = nested(500) }, 500))
    assert(shop.broker.socket:publish(1, shop.name, "job", deep, "{}"))
    shop.broker:event()
    shop:publish("[" .. ("{},"):rep(600000) .. "{}]", { message_id = "4" })
    refused(shop, worker, { "inflates to more than", "64 deep", "64 deep", "500,000 objects" })
  end)

  it("a handler that stages or steps without end is stopped, and commits nothing", function()
    local shop = Shop.new {
      consumer = "retry = {}, concurrency = 1",
      handler = [[
        local large = ("x"):rep(1 << 20)
        local actions = {
          function() msg:write("RPUSH", "$APP:done", "staged") end,
          function(n) msg:write("RPUSH", "$APP:done", large .. n) end,
          function() msg:send("job", {}) end,
          function(n) msg:step("step" .. n, function() return n end) end,
          function() msg:step("large", function() return large end) end,
        }
        for n = 1, msg.id == "good" and 0 or math.maxinteger do actions[tonumber(msg.id)](n) end
      ]],
    }
    local worker = work(shop)
    shop:ok("send", "job", "--id-field", "n", { input = select(2, Shop.numbered(5)) })
    refused(shop, worker, { "at most 1000", "64 MiB", "at most 1000", "1000 steps", "64 KiB" })
  end)

  it("a send past the limits on body, id, nesting, headers and outbox raises", function()
    local shop = Shop.new { app = "limits = { outbox = 1 }" }
    local script = shop:script [[
      local function try(data, options)
        options.delay = "1h"
        local ok, err = pcall(moonpost.send, "job", data, options)
        print(ok and "accepted" or err.message)
      end
      local large, cycle = ("x"):rep(32 << 20), {}
      cycle.again = cycle
      try(large, {})
      try({}, { id = large })
      try(cycle, {})
      try({}, { headers = cycle })
      try({}, { headers = { note = large:sub(1, 120001) } })
      try({}, {})
      try({}, {})
    ]]
    local process = capped(shop, 'exec "$@"', "exec", script)
    assert.equal(0, process:wait())
    local printed = process:output():gmatch "[^\n]+"
    for _, wanted in ipairs { "limits.body", "limits.id", "64 deep", "64 deep", "120,?000", "^accepted", "outbox" } do
      assert.matches(wanted, printed())
    end
  end)

  it("`send` refuses an endless line at once, and still sends what came before", function()
    local shop = Shop.new()
    shop:start()
    local endless = [[{ echo '{"n":1}'; head -c 9000000 /dev/zero; while printf x; do sleep 1; done; } | "$@"]]
    capped(shop, endless, "send", "job", "--id-field", "n"):await "line 2: [^\n]*limits.body"
    shop:expect("done", { "1" })
  end)

  it("`send` skips a line that is larger than its memory, though it begins as JSON", function()
    local input = [[{ printf '{}%9000000s' ''; head -c 300000000 /dev/zero; printf '\n{}\n'; } | "$@"]]
    local process = capped(Shop.new(), input, "send", "job", "--delay", "1h")
    assert.equal(1, process:wait())
    assert.matches("1 message; skipped 1 line", process:output())
  end)
end)
