-- One seed: starts the workers, lets the workload and the faults play out, replays failures as an operator would,
-- waits for rest, and judges what happened.

local Control = require "moonpost.ledger.control"
local Faults = require "moonpost.simulation.faults"
local Fleet = require "moonpost.testing.fleet"
local History = require "moonpost.simulation.history"
local Inspector = require "moonpost.testing.inspector"
local Sim = require "moonpost.simulation.sim"
local Stubs = require "moonpost.testing.stubs"
local Taps = require "moonpost.simulation.taps"
local Trace = require "moonpost.simulation.trace"
local Worker = require "moonpost.worker"
local World = require "moonpost.testing.world"
local app = require "moonpost.app"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local failed_store = require "moonpost.operations.failures"
local foreign = require "moonpost.testing.foreign"
local guard = require "moonpost.app.guard"
local leaks = require "moonpost.simulation.leaks"
local lines = require "moonpost.simulation.lines"
local list = require "moonpost.testing.list"
local outgoing = require "moonpost.message.outgoing"
local promises = require "moonpost.simulation.promises"
local scripts = require "moonpost.ledger.scripts"
local starvation = require "moonpost.simulation.starvation"
local text = require "moonpost.text"
local waiting = require "moonpost.simulation.waiting"

local START_SECONDS, LOOK_SECONDS, STRIDE_SECONDS = 10, 0.05, 0.2
local MOST_REPLAYS, MOST_ITEMS = 3, 1000000
-- Loading these in every seed would only cost time. An outage makes Redis forget them.
local COMMON_SCRIPTS = "open presence sweep hooks_claim claim inspect fail commit "
  .. "outbox_claim outbox_put outbox_bundle outbox_forget"

---@class moonpost.simulation.Result
---@field violations moonpost.simulation.Violation[]
---@field trace? string[]
---@field counts table<string, integer> Of faults by kind, commits, replayed messages, claims ahead of a slot, and canaries' calls.

---@class moonpost.simulation.Run
---@field world moonpost.testing.World
---@field broker moonpost.testing.Broker
---@field redis moonpost.testing.Redis
---@field stubs moonpost.testing.Stubs
---@field fleet moonpost.testing.Fleet
---@field history moonpost.simulation.History
---@field trace moonpost.simulation.Trace
---@field app moonpost.AppSpec
---@field first_app string|table
---@field next_app? string|table
---@field reader moonpost.Worker Its ledger goes straight to Redis.
---@field lease number The longest of the app's, which sets the length of faults.
---@field private plan table The options, checked.
---@field private sim moonpost.simulation.Sim
---@field private faults moonpost.simulation.Faults
---@field private random moonpost.testing.Random
---@field private inspector moonpost.testing.Inspector
---@field private taps moonpost.simulation.Taps
---@field private jobs { machine: moonpost.testing.Machine? }[] Those that have not ended.
---@field private replays integer
---@field private violations moonpost.simulation.Violation[]
local Run = {}
Run.__index = Run

---@param promise string
---@param message string
---@param id? string
function Run:fail(promise, message, id)
  self.violations[#self.violations + 1] = { promise = promise, message = message, id = id }
end

---@return number seconds A delay within the workload's spread.
function Run:any_time()
  return self.random:fraction() * self.plan.spread
end

---Runs `fn` after a while, as a task of any worker that is up.
---@param seconds number
---@param fn fun(worker: moonpost.Worker)
function Run:schedule(seconds, fn)
  local job = {}
  local function begin()
    local up = list.filter(self.fleet.members, function(member)
      return member.started and not member.machine.paused and not member.worker.stopping
    end)
    if not (up[1] and self.world.transit) then
      return self.world:after(math.max(LOOK_SECONDS, self.lease / 10), begin)
    end
    local member = self.random:pick(up)
    job.machine = member.machine
    member.machine.loop:spawn(function()
      fn(member.worker)
      list.remove(self.jobs, job)
    end)
  end
  self.jobs[#self.jobs + 1] = job
  self.world:after(seconds, begin)
end

---@param message moonpost.testing.Message
---@return boolean checked Whether it is on a route with check delivery, and on no other.
function Run:is_checked(message)
  local checked = false
  for _, route in pairs(self.app.routes) do
    if route.exchange == message.exchange and route.routing_key == message.routing_key then
      if not route.receipt_to or not message.properties:find(route.receipt_to, 1, true) then
        return false
      end
      checked = true
    end
  end
  return checked
end

---Fails the seed if a publish would miss a consumer that a live worker still binds to it.
---@param message moonpost.testing.Message
function Run:check_bindings(message)
  local reached = self.broker:route(message.exchange, message.routing_key)
  for _, member in ipairs(self.fleet.members) do
    local live = member.started and member.machine.alive and member.worker:ready()
    for _, consumer in
      ipairs(live and app.audience(member.worker.app, message --[[@as any]]) or {})
    do
      if not list.find(reached, self.broker.queues[consumer.queue]) then
        local format = "%s has %s bound to %s, but the broker does not"
        self:fail(
          "a binding stays while it is wanted",
          format:format(member.machine.name, consumer.name, message.routing_key)
        )
      end
    end
  end
end

---@param seconds number For which the running code holds its worker's CPU.
function Run:spin(seconds)
  for _, member in ipairs(self.fleet.members) do
    if member.worker == guard.scope().worker then
      self.taps:spin(seconds)
      table.insert(self.faults.stalls, { from = self.world.now, to = self.world.now + seconds })
      member.machine:spin(seconds)
    end
  end
end

---@param random? moonpost.testing.Random Decides which calls of a canary's handlers fail. Without it, none is made to.
function Run:spoil_canaries(random)
  self.taps.spoiler = random
end

---@return moonpost.Failure[]
function Run:failures()
  return self.inspector:failures(self.reader, {})
end

---@private
---@param worker moonpost.Worker
---@param failure moonpost.Failure
function Run:replay(worker, failure)
  local step = failure.uncertain and self.plan.uncertain and self.plan.uncertain(self.sim, failure) or nil
  local story = failure.consumer and self.history:story(failure.consumer, failure.routing_key or "", failure.id)
  local moment = self.history:moment()
  if story and step == "rerun" then
    story.reruns = story.reruns + 1
  end
  self.trace:add("operator", "replays %s of %s, %s", failure.id, failure.consumer or failure.route, failure.status)
  local ok, replayed, err = pcall(failed_store.replay, worker, failure, step)
  if not ok and not errors.is(replayed) then
    error(replayed, 0)
  elseif not (ok and replayed) then
    self.trace:add("operator", "cannot replay %s: %s", failure.id, err or replayed)
  elseif story then
    story.replayed = math.max(moment, story.replayed or 0)
  end
end

---Has the operator look into the failed store soon, and replay what is there.
function Run:notice_failure()
  if not self.plan.replay or self.replays >= MOST_REPLAYS or self.random:chance(0.3) then
    return
  end
  self.replays = self.replays + 1
  self:schedule(self.lease * self.random:fraction() ^ 4, function(worker)
    for _, failure in ipairs(self:failures()) do
      if failure.status == "failed" or (failure.status == "replaying" and self.random:chance(0.3)) then
        self:replay(worker, failure)
      end
    end
  end)
end

---Has the operator discard the records of consumers that are being replayed, and now and then a failed one. It asks
---the ledger itself, since what a command refuses can still happen: for a consumer that was removed and comes back.
function Run:discard()
  for _, failure in ipairs(self:failures()) do
    local failed = failure.status == "failed"
    if failure.stage == "consume" and (failure.status == "replaying" or failed and self.random:chance(0.2)) then
      local story = self.history:story(failure.consumer, failure.routing_key or "", failure.id)
      self.trace:add("operator", "discards %s of %s, %s", failure.id, failure.consumer, failure.status)
      if self.reader.failures:discard(failure) then
        story.discarded = { moment = self.history:moment(), round = failure.round }
        story.forgotten = story.forgotten or failed
      end
    end
  end
end

---@private
---@return string? reason Nil once nothing is left to happen.
function Run:unrest()
  if self.faults.open > 0 or self.world.crossings:next_due() < math.huge then
    return "a fault or a transfer is under way"
  end
  local filled, full
  for name, queue in pairs(self.broker.queues) do
    if queue.unacked == 0 and queue:depth() > 0 and not queue.consumers[1] then
      full = full or lines.full(self)
    end
    local left = queue.unacked > 0 or (queue:depth() > 0 and not (full and full[name]))
    filled = left and name < (filled or "\255") and name or filled
  end
  if filled then
    return "a message is left in queue " .. filled
  end
  for _, job in ipairs(self.jobs) do
    if not job.machine or job.machine.alive then
      return "a call of the workload has not returned"
    end
  end
  for _, member in ipairs(self.fleet.members) do
    local worker = member.worker
    if not member.started or worker.stopping or worker.publisher.count > 0 or not worker:idle() then
      return member.machine.name .. " is still at work"
    end
  end
  local counts = self.reader.control:counts(math.huge)
  if counts.outbox + counts.parked + counts.delayed > 0 then
    return "a record is left in the outbox"
  end
  if self.reader.failures:owe_hooks() then
    return "a call of `on_failed` or `on_recovered` is still owed"
  end
  return waiting.unrest(self) or lines.unrest(self)
end

---@private
---@param options table
---@param redis moonpost.testing.Redis
---@return moonpost.testing.Fleet
function Run:new_fleet(options, redis)
  local env = { MOONPOST_LOG_LEVEL = self.trace.lines and "info" or "error" }
  env.MOONPOST_REVIEW_INTERVAL = self.faults:needs_reviews() and "200ms" or nil
  for name, value in pairs(self.plan.env) do
    env[name] = value
  end
  env.MOONPOST_AMQP_URL, env.MOONPOST_REDIS_URL = self.broker.url, redis.url
  options.env, options.bindings = env, self.stubs.bindings
  return Fleet.new(self.world, options)
end

---@private
function Run:start()
  local plan, taps = self.plan, self.taps
  self.fleet = self:new_fleet({
    app = plan.app,
    roles = Worker.ROLES,
    connected = function(member)
      self.trace:follow(member.machine)
      taps:tap_worker(member.worker)
    end,
  }, self.redis)
  for name in COMMON_SCRIPTS:gmatch "%S+" do
    self.redis:call("SCRIPT", "LOAD", scripts[name].source)
  end
  for place = 1, plan.workers or self.random:pick { 2, 2, 2, 2, 3 } do
    self.fleet:start(place)
  end
  self.fleet:await(START_SECONDS)
  local worker = self.fleet.members[1].worker
  self.app, self.reader, self.lease = worker.app, self.inspector:reader(worker), next(worker.app.consumers) and 0 or 1
  for _, consumer in pairs(self.app.consumers) do
    self.lease = math.max(self.lease, consumer.lease)
  end
  self.reader.control = Control.new(self.reader.ledger)
  for _, route in ipairs(plan.stand_in) do
    for _, other in ipairs(foreign.apps(self.app, outgoing.route(self.app, route))) do
      local fleet = self:new_fleet({ app = other, roles = { "consumer" } }, self.world:redis "outside")
      fleet:start(1)
      fleet:await(START_SECONDS)
    end
  end
  taps:tap_redis(self.redis)
end

---Polls are most of a run's cost, so they fire only when the clock stops anyway, and it stops ever more rarely while
---nothing else happens. That makes them late, as they are on a busy machine.
---@private
---@return string? unrest
function Run:await_rest()
  local world, faults, within, unrest = self.world, self.faults, self.plan.within, nil
  local function finished()
    unrest = self:unrest()
    return not unrest or self.violations[1] or faults.items > MOST_ITEMS
  end
  world.attention = 0
  repeat
    local busy_at = faults.busy_at
    local stride = math.max(STRIDE_SECONDS, math.min(2 * (world.now - busy_at), faults.longest_stride))
    local ended ---@type any
    world:advance(math.min(stride, within - world.now), function()
      ended = finished()
      return ended or (stride > STRIDE_SECONDS and faults.busy_at > busy_at)
    end)
  until ended or world.now >= within
  return unrest
end

---@private
function Run:play()
  local world, faults = self.world, self.faults
  function world.transit(link, item, to_server)
    return faults:transit(link, item, to_server)
  end
  function self.broker.fate(message)
    return faults:fate(message)
  end
  faults:begin(#self.jobs)
  local ok, unrest = pcall(self.await_rest, self)
  self.stubs:verify()
  if not ok then
    self:fail("no worker breaks down", tostring(unrest))
  elseif unrest and not self.violations[1] then
    local promise = unrest:find "^the line of" and "no line is left behind" or "all comes to rest"
    self:fail(promise, ("after %s, %s"):format(duration.format(math.ceil(world.now)), unrest))
  end
end

---@private
function Run:judge()
  self.redis.monitor = nil
  self.redis:call("DEL", Taps.WITNESS)
  lines.mark_parked(self)
  for _, waiter in ipairs(waiting.list(self)) do
    waiter.story.waiting = true
  end
  self.violations = promises.check {
    now = self.world.now,
    clock_stepped = self.faults.struck.clock ~= nil,
    stalls = self.faults.stalls,
    app = self.app,
    next_app = self.next_app and self.taps.adopted[self.next_app],
    history = self.history,
    published = self.broker.published,
    failures = self:failures(),
  }
  if self.plan.patience and not self.violations[1] then
    self.violations = starvation(self.app, self.history, self.faults.spans, self.plan.patience)
  end
  for _, name in ipairs(text.keys(self.plan.invariants)) do
    local ok, result, reason = pcall(self.plan.invariants[name], self.sim)
    if not ok or result == false or (result == nil and reason ~= nil) then
      local cause = not ok and result or reason or "it returned false"
      self:fail(name, tostring(type(cause) == "table" and cause.message or cause))
    end
  end
end

---Comes last, since it changes what the other checks read.
---@private
function Run:look_for_leaks()
  self.world.transit, self.broker.fate = nil, nil
  self.broker:policy { name = "simulation" } -- Time now passes in leaps, in which no worker keeps its queues alive.
  local ok, complaint = pcall(leaks, self)
  if complaint then
    self:fail(ok and "no key leaks" or "no worker breaks down", tostring(complaint))
  end
end

---It raises for a mistake in the plan, such as an app that is not valid or I/O without a stub.
---@param plan table The options of `simulation.run`, checked.
---@param seed integer
---@param traced boolean
---@return moonpost.simulation.Result
function Run.seed(plan, seed, traced)
  local world = World.new { seed = seed }
  local self = setmetatable({
    plan = plan,
    world = world,
    broker = world:broker(),
    redis = world:redis(),
    stubs = Stubs.new(world),
    history = History.new(),
    trace = Trace.new(world, traced),
    random = world.random:fork(),
    jobs = {},
    replays = 0,
    lease = 0,
    violations = {},
  }, Run)
  self.inspector, self.sim, self.faults = Inspector.new(self.redis), Sim.new(self, seed), Faults.new(self, plan.faults)
  self.taps, self.first_app, self.next_app = Taps.new(world, self.history, self.trace), plan.app, plan.next_app
  plan.workload(self.sim)
  self:start()
  self:play()
  if not self.violations[1] then
    self:judge()
  end
  if plan.leaks and not self.violations[1] then
    self:look_for_leaks()
  end
  local counts = self.faults.struck
  counts.commits, counts.replays = 0, 0
  for _, story in ipairs(self.history.stories) do
    counts.commits, counts.replays = counts.commits + #story.commits, counts.replays + (story.replayed and 1 or 0)
  end
  for _, call in ipairs(self.history.calls) do
    for _, name in ipairs { call.parks and call.wait.kind or call.ending } do
      counts[name] = (counts[name] or 0) + 1
    end
    counts.ahead = call.ahead and (counts.ahead or 0) + 1 or counts.ahead
    counts.tried = call.tried and (counts.tried or 0) + 1 or counts.tried
  end
  return { violations = self.violations, trace = self.trace.lines, counts = counts }
end

return Run
