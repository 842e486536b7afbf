-- Runs users' code so that it can always be stopped: by a deadline, by the CPU limit, or by its own request.
--
-- The code gets a coroutine of its own. Stopping it means never resuming that coroutine, which no `pcall` can catch.

local Shares = require "moonpost.app.shares"
local errors = require "moonpost.errors"
local faults = require "moonpost.app.faults"
local task = require "moonpost.async.task"
local watchdog = require("moonpost.native").watchdog

local resume, yield = coroutine.resume, coroutine.yield
local enter, leave, switch, resume_watched = watchdog.enter, watchdog.leave, watchdog.switch, watchdog.resume
local current, caught = task.current, faults.caught
-- Not tables, since comparing one with a table that users yield would run its `__eq`.
local WAIT, STOP, RETURNED = task.WAIT, coroutine.create(print), coroutine.create(print)
local SPARE_THREADS, LONG_SECONDS = 1024, Shares.LONG_SECONDS

watchdog.spare(faults.OUR_SOURCES)

---What one piece of users' code runs under. The public API finds its worker here.
---@class moonpost.Scope
---@field worker moonpost.Worker
---@field generation moonpost.Generation
---@field timeout? number Seconds for the whole call.
---@field cpu? number Seconds of CPU without a wait; no limit if absent.
---@field share? moonpost.Share Whose CPU time it uses.
---@field attempt? moonpost.Attempt The attempt that it belongs to.
---@field handling? boolean It is a hook or a tick, or a task of one or of an attempt, which a reload lets finish.
---@field pinned? boolean It outlives its generation, as a script does.
---@field traceparent? string
---@field step_key? string The idempotency key of the step that is running.
---@field uncertain? boolean A call failed in a way that leaves its effect unknown.
---@field server_error? boolean An HTTP request that is not safe to repeat got a 5xx other than a gateway's.
---@field stopped? moonpost.Error
---@field task? moonpost.Task
---@field outer? moonpost.Scope That of the guarded call around this one.

local guard = {}

---@type thread[]
local spare = {}

---@param fn any
---@param argument any
local function work(fn, argument)
  while true do
    local ok, first, second = xpcall(fn, caught, argument)
    if not first and second ~= nil then
      second = faults.fault(second) -- It may run a `__tostring` of the user's, so it belongs under the guard.
    end
    fn, argument = nil, nil -- luacheck: ignore 311 (a spare thread must keep nothing alive)
    fn, argument = yield(RETURNED, ok, first, second)
  end
end

---Ends a guarded call. Called from inside it, this does not return.
---@param scope moonpost.Scope
---@param reason moonpost.Error
function guard.stop(scope, reason)
  local owner = scope.task
  scope.stopped = scope.stopped or reason
  if owner and owner == task.current() then
    if owner.thread == coroutine.running() and coroutine.isyieldable() then
      yield(STOP)
    end
    error(reason, 0)
  elseif owner and owner.waiter then
    task.wake(owner.waiter)
  end
end

---@param scope moonpost.Scope
local function expire(scope)
  guard.stop(scope, errors.new("timeout", ("timed out after %gs"):format(scope.timeout)))
end

---Gives up on a coroutine. Its to-be-closed variables run, under the CPU limit, and cannot wait.
---@param scope moonpost.Scope
---@param owner moonpost.Task
---@param thread thread
---@return moonpost.Fault
local function abandon(scope, owner, thread)
  local fault = faults.at(owner.thread or thread, scope.stopped)
  local innermost = owner.thread
  owner.thread = false
  -- Calls nested in this one never return, and their deadlines must not wake the task.
  local inner = owner.scope
  while inner and inner ~= scope do
    inner.task, inner = nil, inner.outer
  end
  for _, stopped in ipairs { thread, innermost ~= thread and innermost or nil } do
    debug.sethook(stopped)
    enter(stopped, scope.cpu or math.huge)
    coroutine.close(stopped)
    leave()
  end
  return fault
end

---Keeps code whose wait has ended from going on while its share rests. What it was woken with is kept for it.
---@param scope moonpost.Scope
---@param share moonpost.Share
---@param owner moonpost.Task
local function rest(scope, share, owner)
  local thread, first, second = owner.thread, owner.first, owner.second
  owner.thread = coroutine.running()
  while share.resting and not scope.stopped do
    share.rested:wait()
  end
  owner.thread, owner.first, owner.second = thread, first, second
end

---Stops code that has passed its CPU limit, perhaps in the middle of starting a wait.
---@param scope moonpost.Scope
---@param owner moonpost.Task
local function stop_overdue(scope, owner)
  scope.stopped = scope.stopped
    or errors.new("cpu", ("used the CPU for %gs without a wait"):format(scope.cpu or math.huge))
  if owner.waiter then
    owner.waiter.task, owner.waiter = false, false
  end
  if owner.timer then
    owner.timer:cancel()
    owner.timer = false
  end
end

---Calls `fn(argument)` from a task.
---@param scope moonpost.Scope
---@param fn function
---@param argument? any
---@return boolean ok False if it raised or was stopped.
---@return any first Its first result, or a moonpost.Fault.
---@return any second A moonpost.Fault, if it returned `nil, err`.
function guard.call(scope, fn, argument)
  local owner, spares = current(), #spare
  ---@cast owner moonpost.Task
  local outer_scope, outer_thread = owner.scope, owner.thread
  local thread = spare[spares] or coroutine.create(work)
  spare[spares] = nil
  local cpu, share, now, timer = scope.cpu or math.huge, scope.share, owner.loop.now, nil
  scope.task, scope.outer, owner.scope, owner.thread = owner, outer_scope, scope, thread

  local ok, first, second
  repeat
    local began = share and now()
    local overdue, alive, mark, succeeded, result, err = resume_watched(thread, cpu, fn, argument)
    if share then
      local shares, seconds = share.shares, now() - began
      shares.slices = shares.slices + 1
      if overdue or seconds > LONG_SECONDS then
        share:held_for(overdue and math.max(seconds, cpu) or seconds)
      end
    end
    if overdue then
      stop_overdue(scope, owner)
    elseif mark == RETURNED then
      ok, first, second = succeeded, result, err
      break
    elseif mark == WAIT then
      -- The timer is set only now, so code that never waits pays for none.
      timer = timer or (scope.timeout and owner.loop:after(scope.timeout, expire, scope))
      if scope.stopped then
        task.wake(owner.waiter)
      end
      yield(WAIT)
      if share and share.resting then
        rest(scope, share, owner)
      end
    elseif not alive then
      scope.stopped = errors.new("memory", tostring(mark))
    elseif mark ~= STOP then
      scope.stopped = errors.new("invalid", "coroutine.yield was called outside a coroutine (try moonpost.sleep)")
    elseif not scope.stopped then
      yield(STOP) -- It is meant for a call around this one.
    end
  until mark ~= WAIT or scope.stopped

  if timer then
    timer:cancel()
  end
  if scope.stopped then
    ok, first, second = false, abandon(scope, owner, thread), nil
  elseif not ok then
    first = faults.fault(first)
  elseif #spare < SPARE_THREADS and second == nil and (first == nil or first == true) then
    spare[#spare + 1] = thread
  end
  scope.task, owner.scope, owner.thread = nil, outer_scope, outer_thread
  return ok, first, second
end

---The scope of the running code.
---@return moonpost.Scope
function guard.scope()
  local owner = current()
  local scope = owner and owner.scope
  if not scope then
    errors.raise("no_app", "this call needs a running app: make it in a handler, or in a spec through t:run(fn)")
  end
  return scope --[[@as moonpost.Scope]]
end

---@param owner moonpost.Task
---@param outer thread|false
---@param thread thread
---@param ok boolean
---@param ... any
---@return any ...
local function resumed(owner, outer, thread, ok, ...)
  local mark = ...
  if mark == WAIT or mark == STOP then
    yield(mark)
    switch(thread)
    return resumed(owner, outer, thread, resume(thread))
  end
  owner.thread = outer
  switch((coroutine.running()))
  return ok, ...
end

---@param thread thread
---@param ... any
---@return any ...
local function forwarding_resume(thread, ...)
  local owner = task.current()
  if not owner or type(thread) ~= "thread" or coroutine.status(thread) ~= "suspended" then
    return resume(thread, ...)
  end
  local outer = owner.thread
  owner.thread = outer == coroutine.running() and coroutine.isyieldable() and thread
  switch(thread)
  return resumed(owner, outer, thread, resume(thread, ...))
end

---@param thread thread
---@return boolean ok
---@return any err
local function watched_close(thread)
  local status = coroutine.status(thread)
  if status == "running" or status == "normal" then
    error(("cannot close a %s coroutine"):format(status), 2)
  end
  switch(thread)
  local ok, err = coroutine.close(thread)
  switch((coroutine.running()))
  if ok then
    return true
  end
  return false, err
end

---@param thread thread
---@param ok boolean
---@param ... any
---@return any ...
local function unwrap(thread, ok, ...)
  if not ok then
    if coroutine.status(thread) == "dead" then
      watched_close(thread)
    end
    error(..., 0)
  end
  return ...
end

---The `coroutine` library for users' code: a wait inside their coroutine reaches the loop, and the watchdog follows.
guard.coroutine = {}
for name, fn in pairs(coroutine) do
  guard.coroutine[name] = fn
end
guard.coroutine.resume = forwarding_resume
guard.coroutine.close = watched_close

---@param fn function
---@return function
function guard.coroutine.wrap(fn)
  local thread = coroutine.create(fn)
  return function(...)
    return unwrap(thread, forwarding_resume(thread, ...))
  end
end

return guard
