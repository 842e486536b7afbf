-- Run by moonpost-starved: a task, as a handler would, calls the scheduler while each allocation fails in turn.
--
-- The call may fail. The loop must then go on, serve every other task, and end with no task or timer left.

local Batch = require "moonpost.async.batch"
local Condition = require "moonpost.async.condition"
local Pool = require "moonpost.async.pool"
local task = require "moonpost.async.task"

local function nothing() end

-- Each prepares a loop with `crowd` others. It returns the call that starves, and what is done and checked after it.
local cases = {}

function cases.spawn(loop)
  return function()
    for _ = 1, 5 do
      loop:spawn(nothing)
    end
  end, nothing
end

function cases.wake(loop, crowd)
  local waiters, woken = {}, 0
  for index = 1, crowd do
    waiters[index] = {}
    loop:start(function()
      local word = task.wait(waiters[index], index % 2 == 0 and 50 or nil)
      woken = woken + (word == "go" and 1 or 0)
    end)
  end
  local function wake_all()
    for index = 1, crowd do
      task.wake(waiters[index], "go", index)
    end
  end
  return wake_all, function()
    wake_all()
    task.sleep(1)
    assert(woken == crowd, "a waiter was lost")
  end
end

function cases.wait(loop)
  local waiter, condition = {}, Condition.new()
  return function()
    task.pass()
    task.wait(waiter, 1)
    condition:wait(1, true)
  end, function()
    assert(not task.wake(waiter) and not condition:notify(), "a wait that failed can be woken")
    local began = loop.now()
    task.wait(waiter, 5)
    assert(loop.now() == began + 5, "a wait that failed has ended a later one")
  end
end

function cases.notify(loop, crowd)
  local condition, woken = Condition.new(), 0
  for _ = 1, crowd do
    loop:start(function()
      condition:wait()
      woken = woken + 1
    end)
  end
  return function()
    condition:notify_all()
  end, function()
    condition:notify_all()
    task.sleep(1)
    assert(woken == crowd, "a waiter was lost")
  end
end

function cases.timers(loop, crowd)
  local fired, others = {}, {}
  for index = 1, crowd do
    loop:after(10 + index, function()
      fired[#fired + 1] = loop.now()
    end)
    others[index] = loop:after(index, nothing)
  end
  return function()
    for index = 1, crowd do
      others[index]:cancel()
      loop:after(1 / index, nothing)
    end
  end, function()
    local began = loop.now()
    task.sleep(11 + crowd)
    for index = 1, crowd do
      assert(fired[index] == began + 10 + index, "a timer was lost or late")
    end
  end
end

function cases.defer(loop, crowd)
  local seen, argument = 0, {}
  local function count(given)
    seen = seen + (given == argument and 1 or 0)
  end
  return function()
    for _ = 1, crowd do
      loop:defer(assert, argument)
    end
  end, function()
    loop:defer(count, argument)
    task.sleep(1)
    assert(seen == 1, "a deferred call was lost")
  end
end

function cases.batch(loop, crowd)
  local batch = Batch.new(loop, function(entries)
    assert(entries[1], "a batch was empty")
    for _, entry in ipairs(entries) do
      task.wake(entry, "done")
    end
  end, 2)
  return function()
    for _ = 1, crowd do
      batch:add({}, 1)
    end
    batch:call {}
  end, function()
    assert(batch:call {} == "done")
  end
end

function cases.pool(loop, crowd)
  local pool = Pool.new(loop, 100)
  return function()
    for _ = 1, crowd do
      pool:add(nothing)
    end
  end, function()
    pool:finish()
  end
end

local case, failures = assert(cases[...]), 0

local function try(crowd, first, last)
  local time, made, finished = 0, nil, false
  local loop = task.loop {
    now = function()
      return time
    end,
    ready = nothing,
  }
  local call, check = case(loop, crowd)
  loop:spawn(function()
    -- As under the memory limit, only the handler's own coroutine starves, up to each of its waits.
    local handler = coroutine.create(call)
    local function go_on()
      local _, result = coroutine.resume(handler)
      return result
    end
    task.current().thread, made = handler, 0
    repeat
      local count, _, result = _G.starve(first - made, last - made, go_on)
      made = made + count
      if result == task.WAIT then
        coroutine.yield(result)
      elseif result then
        assert(result:find "not enough memory", result)
        failures = failures + 1
      end
    until result ~= task.WAIT
    task.current().thread = coroutine.running()
    check()
    finished = true
  end)
  repeat
    local busy = loop:turn()
    time = busy and time or math.min(loop.timers:next_due(), loop.polls:next_due())
  until time == math.huge
  assert(finished and loop.tasks == 0, "a task is stuck, or was counted and never started")
  return made
end

for _, crowd in ipairs { 1, 2, 3, 4, 8, 9 } do
  -- Lua asks again after a collection, so it takes two failures to fail one of its allocations.
  for _, span in ipairs { 1, 1 << 40 } do
    local first = 0
    repeat
      first = first + 1
      local ok, made = pcall(try, crowd, first, first + span)
      assert(ok, ("with %d others and allocation %d failing: %s"):format(crowd, first, made))
    until made < first
  end
end
print(failures .. " failures")
