-- One bad handler stops no other, through the program and on real servers.

local support = require "spec.support"

local APP = [[
local moonpost = require "moonpost"
return {
  name = "$APP",
  limits = { cpu = "$CPU", memory = "32MiB" },
  consumers = {
    bad = { exchange = "$APP", bind = "bad", retry = { "0s" }, handler = require "handlers.bad" },
    good = { exchange = "$APP", bind = "good", handler = function(msg) msg:write("INCR", "$APP:good") end },
  },
}]]

-- Each is one line of handlers/bad.lua, with what its error must say.
local CASES = {
  { "while true do end", "used the CPU" },
  { "while true do pcall(function() while true do end end) end", "used the CPU" },
  { "while true do xpcall(function() while true do end end, function() while true do end end) end", "used the CPU" },
  { "while true do coroutine.resume(coroutine.create(function() while true do end end)) end", "used the CPU" },
  { "coroutine.wrap(function() moonpost.sleep '1ms' while true do end end)()", "used the CPU" },
  { "while true do pcall(table.sort, { 1, 2 }, function() while true do end end) end", "used the CPU" },
  { "while true do moonpost.json.encode {} end", "used the CPU" },
  { "return msg.data.absent.field", "attempt to index a nil value" },
  { "moonpost.redis.call('NOSUCH', 'key')", "unknown command" },
  { "moonpost.send('nowhere', {})", 'unknown route "nowhere"' },
  { "table.sort({ 1, 2 }, function() moonpost.sleep '1ms' end)", "make the call first, and pass its result in" },
  { "string.gsub('a', 'a', function() return moonpost.redis.call 'PING' end)", "Lua cannot pause here" },
}

local function app_with(cpu, cases)
  local lines = { 'local moonpost = require "moonpost" local cases = {' }
  for index, case in ipairs(cases) do
    lines[index + 1] = ("function(msg) %s end,"):format(case[1])
  end
  lines[#lines + 1] = "} return function(msg) cases[msg.data.case](msg) end"
  return support.app { ["app.lua"] = APP:gsub("%$CPU", cpu), ["handlers/bad.lua"] = table.concat(lines, "\n") }
end

local function await_failures(app, count)
  return support.eventually(function()
    local records = app:json("failed", "list", "--json")
    return #records == count and records
  end, "the failures", 120)
end

describe("a bad handler", function()
  it("fails its attempts with its own file and line, while other messages go on", function()
    local app, amqp, redis = app_with("100ms", CASES), support.amqp(), support.redis()
    local worker = app:start()
    for index in ipairs(CASES) do
      amqp:publish(app.name, "bad", ('{"case": %d}'):format(index), { message_id = tostring(index) })
      amqp:publish(app.name, "good", "{}")
    end
    for _, record in ipairs(await_failures(app, #CASES)) do
      local index = tonumber(record.id)
      local case = CASES[index]
      assert.matches(case[2], record.error, 1, true)
      assert.matches(("^handlers/bad%%.lua:%d: "):format(index + 1), record.error)
      assert.not_matches("moonpost/", record.error)
      assert.matches(("attempt=2[^\n]* id=%d%%f[%%D]"):format(index), worker:log())
    end
    support.eventually(function()
      assert.equal(tostring(#CASES), redis("GET", app.name .. ":good"))
    end)
    assert.equal(0, worker:stop())
  end)

  it("that eats memory fails alone, and the memory comes back", function()
    local app, amqp =
      app_with("1m", {
        { "local kept = {} while true do kept[#kept + 1] = ('x'):rep(1 << 20) end" },
        { "local function deeper() return 1 + deeper() end deeper()" },
        { "msg:write('SET', '$APP:size', #('x'):rep(8 << 20))" },
      }), support.amqp()
    local worker, redis = app:start(), support.redis()
    amqp:publish(app.name, "bad", '{"case": 1}')
    assert.matches("limits.memory", await_failures(app, 1)[1].error)
    amqp:publish(app.name, "bad", '{"case": 2}')
    await_failures(app, 2)
    amqp:publish(app.name, "bad", '{"case": 3}')
    support.eventually(function()
      return redis("GET", app.name .. ":size")
    end)
    assert.equal(0, worker:stop())
  end)

  it("that spins for longer than the heartbeat is stopped, and the connection lives", function()
    local app, amqp, redis = app_with("100ms", CASES), support.amqp(), support.redis()
    local proxy = support.proxy(app.env.MOONPOST_AMQP_URL)
    local worker = app:start { env = { MOONPOST_AMQP_URL = proxy.url .. "?heartbeat=2" } }
    local connections = proxy:accepted()
    -- Their attempts spin, one after another, for longer than the broker waits for a heartbeat.
    for _ = 1, 32 do
      amqp:publish(app.name, "bad", '{"case": 1}')
    end
    worker:await("failed for good", 120)
    await_failures(app, 32)
    amqp:publish(app.name, "good", "{}")
    support.eventually(function()
      return redis("GET", app.name .. ":good")
    end)
    assert.equal(connections, proxy:accepted())
    assert.equal(0, worker:stop())
  end)
end)
