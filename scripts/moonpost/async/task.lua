-- Tasks in waiting style, and the loop that runs them over a host.
--
-- A turn fires due timers, pulls news from the host, runs the tasks that can go on, and then runs the deferred
-- callbacks, which send what those tasks asked for as one batch. Callbacks never wait; only tasks do.
--
-- A handler that calls in here may run out of memory at any call or new table entry. So each function, in this folder's
-- other files too, takes the steps that can fail first, and only then changes what other tasks rely on.

local Queue = require "moonpost.async.queue"
local TimerHeap = require "moonpost.async.timer_heap"
local can_yield = require("moonpost.native").can_yield
local errors = require "moonpost.errors"

local resume, yield = coroutine.resume, coroutine.yield
local push, pop = Queue.push, Queue.pop

-- A turn hands back to the host after this long, so that busy tasks cannot starve heartbeats and timers.
local TURN_SECONDS = 0.004
local SPARE_TASKS = 2048

---Any table can stand for one wait. Waking it after that wait has ended does nothing.
---@alias moonpost.Waiter table

---@class moonpost.Task
---@field loop moonpost.Loop
---@field root thread
---@field thread thread|false The innermost coroutine from which a yield reaches the loop.
---@field fn? function
---@field first any
---@field second any
---@field waiter moonpost.Waiter|false Never nil, nor is `timer`, so that setting them needs no memory.
---@field timer moonpost.Timer|false
---@field scope? moonpost.Scope

---@class moonpost.Loop
---@field host moonpost.Host
---@field now fun(): number
---@field timers moonpost.TimerHeap
---@field polls moonpost.TimerHeap Timers that only look for changes; a virtual clock may skip them in a quiet world.
---@field tasks integer How many are alive.
---@field turn_ends number When this turn should hand back to the host.
---@field package queue moonpost.Queue The tasks that can go on.
---@field private behind? boolean The last turn ran out of time.
---@field private overtakers integer How many more must run before the backlog that was last overtaken has moved.
---@field package spare moonpost.Task[]
---@field private deferred [function, any][]
---@field private watchers table<integer, fun()>
---@field private last_id integer
local Loop = {}
Loop.__index = Loop

local task = {}

---What a task yields when it waits. Whoever resumes a coroutine inside a task passes it on.
task.WAIT = coroutine.create(print)
local WAIT = task.WAIT

---@type moonpost.Task?
local current

---@param self moonpost.Task
local function work(self)
  while true do
    local fn, first, second = self.fn, self.first, self.second
    self.fn, self.first, self.second = nil, nil, nil
    ---@cast fn function
    fn(first, second)
    fn, first, second = nil, nil, nil -- luacheck: ignore 311 (a spare task must keep nothing alive)
    yield()
  end
end

---@param host moonpost.Host
---@return moonpost.Loop
function task.loop(host)
  return setmetatable({
    host = host,
    now = host.now,
    timers = TimerHeap.new(),
    polls = TimerHeap.new(),
    tasks = 0,
    turn_ends = 0,
    queue = Queue.new(),
    overtakers = 0,
    spare = {},
    deferred = {},
    watchers = {},
    last_id = 0,
  }, Loop)
end

---@param self moonpost.Loop
---@param fn function
---@param first any
---@param second any
---@return moonpost.Task
local function hire(self, fn, first, second)
  local spare = self.spare
  local new = spare[#spare]
  if not new then
    local root = coroutine.create(work)
    return {
      loop = self,
      root = root,
      thread = root,
      waiter = false,
      timer = false,
      fn = fn,
      first = first,
      second = second,
    }
  end
  spare[#spare], new.fn, new.first, new.second = nil, fn, first, second
  return new
end

---Runs a task until it waits or ends.
---@param self moonpost.Loop
---@param running moonpost.Task
local function step(self, running)
  local outer = current
  current = running
  local ok, mark = resume(running.root, running)
  current = outer
  if not ok then
    error(debug.traceback(running.root, tostring(mark)), 0)
  elseif mark ~= WAIT then
    local spare = self.spare
    self.tasks = self.tasks - 1
    if #spare < SPARE_TASKS then
      spare[#spare + 1] = running
    end
  end
end

---Starts a task. It must not raise: that is a fault of ours, and ends the loop. Users' code runs under `guard`.
---@param fn fun(first: any, second: any)
---@param first? any
---@param second? any
function Loop:spawn(fn, first, second)
  push(self.queue, hire(self, fn, first, second))
  self.tasks = self.tasks + 1
end

---Like `spawn`, but the task runs at once, up to its first wait. Not for code that runs under `guard`.
---@param fn fun(first: any)
---@param first? any
function Loop:start(fn, first)
  self.tasks = self.tasks + 1
  step(self, hire(self, fn, first))
end

---@param seconds number
---@param callback fun(argument: any)
---@param argument? any
---@return moonpost.Timer
function Loop:after(seconds, callback, argument)
  return self.timers:add(self.now() + seconds, callback, argument)
end

---Like `after`, for a callback that finds nothing to do unless something else has changed.
---@param seconds number
---@param callback fun(argument: any)
---@param argument? any
---@return moonpost.Timer
function Loop:poll(seconds, callback, argument)
  return self.polls:add(self.now() + seconds, callback, argument)
end

---Ends this turn once the running task waits, so that what has been written leaves now.
function Loop:end_turn()
  self.turn_ends = -math.huge
end

---Runs a callback at the end of this turn.
---@param callback fun(argument: any)
---@param argument table
function Loop:defer(callback, argument)
  local deferred = self.deferred
  deferred[#deferred + 1] = { callback, argument }
end

---@param callback fun() Called each time the host reports the id.
---@return integer id For the host's object.
function Loop:watch(callback)
  self.last_id = self.last_id + 1
  self.watchers[self.last_id] = callback
  return self.last_id
end

---@param id integer
function Loop:unwatch(id)
  self.watchers[id] = nil
end

---@private
function Loop:run_tasks()
  local queue, now = self.queue, self.now
  self.turn_ends = now() + TURN_SECONDS
  local ran = 0
  while queue.size > 0 do
    step(self, pop(queue))
    ran = ran + 1
    if now() > self.turn_ends then
      break
    end
  end
  self.behind = queue.size > 0
  self.overtakers = self.behind and self.overtakers - ran or 0
end

---Fires timers. The tasks that they wake go ahead of a backlog, unless that has not moved since it was last overtaken.
---@private
---@param now number
function Loop:fire_timers(now)
  local queue = self.queue
  local backlog = queue.size
  self.timers:fire(now)
  if self.behind and queue.size > backlog and self.overtakers <= 0 then
    self.overtakers = queue.size - backlog + 1
    for _ = backlog + 1, queue.size do
      queue:push_front(queue:pop_back())
    end
  end
end

---@return boolean busy Whether another turn has work at once.
function Loop:turn()
  local now = self.now()
  for id in self.host.ready do
    local callback = self.watchers[id]
    if callback then
      callback()
    end
  end
  self:fire_timers(now)
  self.polls:fire(now)
  self:run_tasks()
  local deferred = self.deferred
  if deferred[1] then
    self.deferred = {}
    for index = 1, #deferred do
      local call = deferred[index]
      call[1](call[2])
    end
  end
  return self.queue.size > 0 or self.deferred[1] ~= nil
end

---Runs the loop until `fn`, as a task, has returned.
---@param fn fun(): any
---@return any result
function Loop:run(fn)
  local finished, result = false, nil
  self:spawn(function()
    result = fn()
    finished = true
  end)
  while true do
    local busy = self:turn()
    if finished then
      self.host.wait(0)
      return result
    end
    local due = math.min(self.timers:next_due(), self.polls:next_due())
    self.host.wait(busy and 0 or math.max(0, math.min(due - self.now(), 60)))
  end
end

---@return moonpost.Task?
function task.current()
  return current
end

---Raises unless the caller can wait. Call it before starting the I/O that a wait is for.
---@return moonpost.Task
function task.waitable()
  local self = current
  if not self then
    errors.raise("cannot_wait", "this call waits, so it must run in a handler, a timer or a script")
  elseif not can_yield(self.thread) then
    errors.raise(
      "cannot_wait",
      "this call waits, but Lua cannot pause here (in a sort or gsub callback, a metamethod such as __tostring, "
        .. "or a library's own coroutine): make the call first, and pass its result in"
    )
  end
  return self --[[@as moonpost.Task]]
end

---Ends a wait with up to two values. The task goes on later in this turn.
---@param waiter moonpost.Waiter
---@param first? any
---@param second? any
---@return boolean woken False if the wait had already ended.
function task.wake(waiter, first, second)
  local waiting = waiter.task
  if not waiting then
    return false
  end
  waiting.first, waiting.second = first, second
  push(waiting.loop.queue, waiting)
  waiter.task, waiting.waiter = false, false
  local timer = waiting.timer
  if timer then
    timer:cancel()
    waiting.timer = false
  end
  return true
end

---@param waiter moonpost.Waiter
local function expire(waiter)
  task.wake(waiter, nil, "timeout")
end

---The one function that waits. Leave `seconds` out only where the waiter's holder has a deadline of its own.
---@param waiter moonpost.Waiter
---@param seconds? number
---@param polling? boolean The timeout is a `Loop:poll`.
---@return any first What `wake` was given, or `nil, "timeout"`.
---@return any second
function task.wait(waiter, seconds, polling)
  local self = task.waitable() -- Its call also makes the room on the stack that `yield` needs.
  if seconds then
    waiter.task = false
    self.timer = (polling and Loop.poll or Loop.after)(self.loop, seconds, expire, waiter)
  end
  waiter.task = self
  self.waiter = waiter
  yield(WAIT)
  if self.timer then -- Whoever woke it ran out of memory before this.
    self.timer:cancel()
    self.timer = false
  end
  local first, second = self.first, self.second
  self.first, self.second = nil, nil
  return first, second
end

---Lets the other tasks that can go on do so first.
function task.pass()
  local self = task.waitable()
  push(self.loop.queue, self)
  yield(WAIT)
end

---@param seconds number
function task.sleep(seconds)
  task.wait({}, seconds)
end

return task
