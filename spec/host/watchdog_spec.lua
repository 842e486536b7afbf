local errors = require "moonpost.errors"
local guard = require "moonpost.app.guard"
local host = require "moonpost.host"
local program = require "spec.host.program"
local support = require "spec.support"
local task = require "moonpost.async.task"
local watchdog = require("moonpost.native").watchdog

local CPU = 0.02

local function spin()
  local turns = 0
  while true do
    turns = turns + 1
  end
end

local function burn(seconds)
  local stop = os.clock() + seconds
  repeat
    local now = os.clock()
  until now > stop
end

local function stop_code(fn, scope)
  local ok, fault = guard.call(scope or { cpu = CPU }, fn)
  assert.is_false(ok)
  return fault.value.code, fault
end

describe("code that holds the CPU", function()
  local spinners = {
    ["in a plain loop"] = spin,
    ["under pcall"] = function()
      while true do
        pcall(spin)
      end
    end,
    ["under xpcall with a handler that spins"] = function()
      xpcall(spin, spin)
    end,
    ["in its own coroutines"] = function()
      while true do
        guard.coroutine.resume(coroutine.create(guard.coroutine.wrap(spin)))
        guard.coroutine.wrap(spin)()
      end
    end,
    ["in a sort callback"] = function()
      while true do
        pcall(table.sort, { 1, 2, 3 }, spin)
      end
    end,
    ["in an error's __tostring"] = function()
      error(setmetatable({}, { __tostring = spin }))
    end,
    ["again while it is being closed"] = function()
      local _ <close> = setmetatable({}, { __close = spin })
      spin()
    end,
    ["while it closes a coroutine"] = function()
      local thread = coroutine.create(function()
        local _ <close> = setmetatable({}, { __close = spin })
        coroutine.yield()
      end)
      guard.coroutine.resume(thread)
      guard.coroutine.close(thread)
    end,
    ["after a wait"] = function()
      task.sleep(0)
      spin()
    end,
    ["around guarded calls"] = function()
      while true do
        guard.call({ cpu = 60 }, os.clock)
      end
    end,
    ["and removes hooks"] = function()
      debug.sethook()
      spin()
    end,
  }
  for name, fn in pairs(spinners) do
    it("is stopped " .. name, function()
      assert.equal("cpu", (stop_code(fn)))
    end)
  end

  it("is blamed by its line, and its variables are closed", function()
    local closed
    local _, fault = stop_code(function()
      local _ <close> = setmetatable({}, {
        __close = function()
          closed = true
        end,
      })
      spin()
    end)
    assert.matches("watchdog_spec.lua:%d+: used the CPU for 0.02s without a wait", fault.text)
    assert.is_true(closed)
  end)

  it("leaves nothing armed", function()
    local inherited
    local thread = coroutine.create(function()
      pcall(table.sort, { 1, 2 }, spin)
    end)
    watchdog.enter(thread, CPU)
    coroutine.resume(thread)
    assert.is_true(watchdog.leave())
    assert.is_nil(debug.gethook(thread))

    stop_code(function()
      inherited = coroutine.create(function()
        burn(10 * CPU)
        return "whole"
      end)
      guard.coroutine.resume(inherited)
    end)
    assert.same({ true, "whole" }, { coroutine.resume(inherited) })
    assert.same({ true }, { guard.call({ cpu = 60 }, burn, 2 * CPU) })
    assert.is_nil(debug.gethook())
  end)

  it("gets the whole limit again after each wait", function()
    assert.is_true(guard.call({ cpu = 0.15 }, function()
      for _ = 1, 10 do
        burn(0.03)
        task.sleep(0)
      end
    end))
  end)

  it("ends the process if it is one long C call", function()
    local result = program.run [[
      require("moonpost.app.guard").call({ cpu = 0.02 }, function() ("a"):rep(1e5):find ".-.-.-b" end)
    ]]
    assert.equal(1, result.status)
    assert.matches("held the CPU for ten times its limit", result.stderr)
  end)

  it("is stopped under a stock interpreter too", function()
    local text = [[
      local watchdog, thread = require("moonpost.native").watchdog, coroutine.create(function() while true do end end)
      watchdog.enter(thread, 0.02)
      print(coroutine.resume(thread), watchdog.leave())
    ]]
    -- A module built with ASan needs its runtime to be loaded first.
    local env = { LUA_CPATH_5_4 = host.system.libraries .. "/?.so", LD_PRELOAD = support.asan }
    assert.same(
      { status = 0, stdout = "true\ttrue\n", stderr = "" },
      support.run({ "lua5.4", "-e", text }, { env = env })
    )
  end)
end)

describe("guarded code", function()
  it("waits inside its own coroutines", function()
    local ok, first, second = guard.call({ cpu = 60 }, function()
      local numbers = guard.coroutine.wrap(function()
        task.sleep(0)
        coroutine.yield(1)
        task.sleep(0)
        return 2
      end)
      return numbers(), numbers()
    end)
    assert.same({ true, 1, 2 }, { ok, first, second })
  end)

  it("is stopped at its deadline, or by its own request, even under pcall", function()
    local code = stop_code(function()
      pcall(guard.coroutine.wrap(task.sleep), 60)
      error "went on"
    end, { timeout = 0.01 })
    assert.equal("timeout", code)
    code = stop_code(function()
      pcall(guard.stop, guard.scope(), errors.new("rejected", "no"))
      error "went on"
    end, {})
    assert.equal("rejected", code)
  end)

  it("takes the calls nested in it along when it is stopped", function()
    local outer = { timeout = 0.01 }
    stop_code(function()
      guard.call({ timeout = 0.05 }, task.sleep, 60)
    end, outer)
    assert.same({ nil, "timeout" }, { task.wait({}, 0.1) })

    outer = {}
    local went_on = false
    stop_code(function()
      guard.call({}, function()
        guard.stop(outer, errors.new("rejected", "no"))
      end)
      went_on = true
    end, outer)
    assert.is_false(went_on)
  end)

  it("cannot grow past the memory limit, which does not bind other code", function()
    finally(function()
      host.system.limit_memory(math.maxinteger)
    end)
    collectgarbage()
    host.system.limit_memory(math.floor(collectgarbage "count" * 1024) + 4000000)
    local _, fault = stop_code(function()
      local kept = {}
      for index = 1, 1000 do
        kept[index] = ("x"):rep(100000)
      end
      return kept
    end, {})
    assert.matches("limits.memory", fault.text, 1, true)
    assert.equal(8000000, #("x"):rep(8000000))
    collectgarbage()
    assert.is_true((guard.call({}, string.upper, ("x"):rep(100000))))
  end)
end)
