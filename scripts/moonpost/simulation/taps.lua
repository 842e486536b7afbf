-- Fills a history from the edges of a worker: what handlers are given and do, what `send` answers, and what Redis runs.
--
-- A handler that succeeds is made to stage one more write, which names its call. Redis running that write is the commit.
-- So is a run that ends at a wait, or undone.

local History = require "moonpost.simulation.history"
local Message = require "moonpost.roles.consumer.message"
local commands = require "moonpost.clients.redis.commands"
local errors = require "moonpost.errors"
local faults = require "moonpost.app.faults"
local guard = require "moonpost.app.guard"
local identity = require "moonpost.message.identity"
local list = require "moonpost.testing.list"
local outgoing = require "moonpost.message.outgoing"
local steps = require "moonpost.roles.consumer.steps"
local text = require "moonpost.text"
local workflow_taps = require "moonpost.simulation.workflow_taps"

-- A wait for a server that is longer than this is the server's fault.
local STUCK_SECONDS = 1
-- A lease that is taken ahead of a free slot has this mark in place of the start of its token.
local AHEAD = "next"

---@class moonpost.simulation.Taps
---@field adopted table<string|table, moonpost.AppSpec> Each version that a worker has run, by its source.
---@field spoiler? moonpost.testing.Random Fails calls of a canary's handlers, once they have done all their work.
---@field private history moonpost.simulation.History
---@field private trace moonpost.simulation.Trace
---@field private world moonpost.testing.World
---@field private minted table<string, integer> The moment at which each token was made.
---@field private running table<moonpost.Worker, integer> Calls of handlers.
---@field private spun table<moonpost.Worker, table<string, number>> Seconds of CPU, by consumer.
---@field private debounced table<string, moonpost.simulation.Send> By the digest that begins their tokens.
---@field private calls table<moonpost.Attempt, moonpost.simulation.Call>
local Taps = {}
Taps.__index = Taps

Taps.WITNESS = "moonpost-simulation:commit"

---@param world moonpost.testing.World
---@param history moonpost.simulation.History
---@param trace moonpost.simulation.Trace
---@return moonpost.simulation.Taps
function Taps.new(world, history, trace)
  local self = { world = world, history = history, trace = trace, minted = {}, calls = {}, running = {}, spun = {} }
  self.debounced, self.adopted = {}, {}
  return setmetatable(self, Taps)
end

---Notes that the running code holds its worker's CPU.
---@param seconds number
function Taps:spin(seconds)
  local scope = guard.scope()
  local spun, name = self.spun[scope.worker], scope.attempt and scope.attempt.delivery.consumer or ""
  spun[name] = (spun[name] or 0) + seconds
  self.trace:add(scope.worker.host.hostname, "%s holds the CPU for %.3fs", name ~= "" and name or "code", seconds)
end

---@private
---@param worker moonpost.Worker
---@param consumer string
---@return number seconds For which other code than this consumer's has held the worker's CPU.
function Taps:stolen(worker, consumer)
  local seconds, spun = 0, self.spun[worker]
  for _, name in ipairs(text.keys(spun)) do
    seconds = seconds + (name ~= consumer and spun[name] or 0)
  end
  return seconds
end

---@param callback fun(_: any, err: any)
---@return table closer
local function on_close(callback)
  return setmetatable({}, { __close = callback })
end

---@param value any
---@return boolean outage Whether it says that RabbitMQ or Redis was away.
local function is_outage(value)
  return errors.is(value)
    and value.code == "unavailable"
    and (text.starts(value.message, "Redis") or text.starts(value.message, "RabbitMQ"))
end

---@private
---@param call moonpost.simulation.Call
---@param msg any
---@param who string
function Taps:tap_steps(call, msg, who)
  local step, story = msg.step, call.story
  local function watch(run, fn, ...)
    story.steps[#story.steps + 1] = run
    self.trace:add(who, "%s runs step %s of %s", story.consumer, run.name, story.id)
    local _ <close> = on_close(function(_, err)
      run.failed = run.failed or err ~= nil
    end)
    local result, err = fn(...)
    run.failed = result == false or (result == nil and err ~= nil)
    return result, err
  end
  local undone
  local function watch_undo(name, undo)
    return function(result, key)
      local run, returned = { call = call, name = "undo: " .. name, once = false, key = key }, false
      if undone then
        story.finished[undone.name] = story.finished[undone.name] or self.history:moment()
      end
      undone = run
      local _ <close> = on_close(function()
        story.charges = story.charges + ((run.failed or not returned) and not call.tried and 1 or 0)
      end)
      local outcome, err = watch(run, undo, result, key)
      returned = true
      return outcome, err
    end
  end
  function msg.step(_, name, fn, options)
    local function watched(key)
      return watch({ call = call, name = name, once = options and options.once or false, key = key }, fn, key)
    end
    local undo = type(options) == "table" and type(options.undo) == "function" and options.undo
    options = undo and { once = options.once, undo = watch_undo(name, undo) } or options
    local result = step(msg, name, type(fn) == "function" and watched or fn, options)
    story.finished[name] = story.finished[name] or self.history:moment()
    call.undoable[#call.undoable + 1] = undo and name or nil
    return result
  end
end

---Notes what a send's place among others depends on.
---@private
---@param send moonpost.simulation.Send
---@param intent? { key: any, debounce: { key: any }? }
---@param delayed any
function Taps:note_place(send, intent, delayed)
  send.began = send.began or self.history:moment()
  if intent and intent.debounce then
    send.burst = outgoing.key(intent.debounce.key or intent.key)
    self.debounced[identity.of(send.route, send.id)] = send
  elseif intent and intent.key and not delayed then
    send.key = outgoing.key(intent.key)
  end
end

---@private
---@param call moonpost.simulation.Call
---@param msg any
function Taps:tap_staging(call, msg)
  local write, send = msg.write, msg.send
  function msg.write(_, ...)
    write(msg, ...)
    call.writes[#call.writes + 1] = History.command(commands.words(...))
  end
  function msg.send(_, route, data, options)
    local began = self.history:moment()
    local id = send(msg, route, data, options)
    local staged = self.history:send(route, id)
    staged.began = staged.began or began
    self:note_place(staged, options, options and (options.delay or options.at))
    staged.staged = true
    staged.withheld, call.sends[#call.sends + 1] = "the attempt that staged it did not commit", staged
    return id
  end
end

---What a transaction stages counts for each call that gets its result. The run that committed is the last of its
---function, which does not run once the row is there.
---@private
---@param target any A message, or a batch handler's list.
---@param calls table<any, moonpost.simulation.Call> By its messages.
function Taps.tap_transactions(target, calls)
  local transaction = target.transaction
  function target.transaction(_, name, fn, options)
    local function watched(tx, fresh)
      local outer = {}
      for _, msg in ipairs(fresh or { target }) do
        local call, kept = calls[msg], { writes = {}, sends = {} }
        outer[call], call.story.kept = { call.writes, call.sends }, call.story.kept or {}
        call.story.kept[name], call.writes, call.sends = kept, kept.writes, kept.sends
      end
      local _ <close> = on_close(function()
        for call, lists in pairs(outer) do
          call.writes, call.sends = table.unpack(lists)
        end
      end)
      return fn(tx, fresh)
    end
    local result = transaction(target, name, type(fn) == "function" and watched or fn, options)
    for _, call in pairs(calls) do
      for field, items in pairs(call.story.kept and call.story.kept[name] or {}) do
        table.move(items, 1, #items, #call[field] + 1, call[field])
      end
    end
    return result
  end
end

---@private
---@param attempt moonpost.Attempt
---@param msg any
---@return moonpost.simulation.Call
function Taps:begin_call(attempt, msg)
  local delivery, worker, token = attempt.delivery, attempt.worker, assert(attempt.delivery.token)
  local story, who = self.history:story(delivery.consumer, msg.routing_key, msg.id), worker.host.hostname
  local call = self.history:call(story, msg.attempt, self.minted[token:sub(#AHEAD + 1)])
  call.began_at, call.round, call.ahead = worker.loop.now(), delivery.round or 0, text.starts(token, AHEAD)
  self.calls[attempt.batch or attempt], story.body = self.calls[attempt.batch or attempt] or call, delivery.body
  call.tried = attempt.generation.on_trial
  story.key = attempt.consumer.spec.keyed and delivery.key or story.key
  self:tap_staging(call, msg)
  self:tap_steps(call, msg, who)
  workflow_taps.tap_waits(self.history, self.world, call, msg)
  Taps.tap_transactions(msg, { [msg] = call })
  local side = call.tried and " as a canary" or ""
  self.trace:add(who, "%s begins attempt %d of %s%s", story.consumer, msg.attempt, story.id, side)
  return call
end

---@param cause any
---@return boolean
local function is_deferral(cause)
  return errors.is(cause) and cause.code == "deferred"
end

---A handler of one message is treated as one of a list of one.
---@private
---@param consumer string
---@param handler function
---@return function handler
function Taps:handler(consumer, handler)
  return function(given)
    local scope = assert(guard.scope().attempt)
    local worker, attempts, msgs = scope.worker, scope.list or { scope }, scope.list and list.copy(given) or { given }
    local calls, by_message, writes, succeeded, failure = {}, {}, {}, false, nil
    for index, attempt in ipairs(attempts) do
      writes[index] = msgs[index].write
      calls[index] = self:begin_call(attempt, msgs[index])
      by_message[msgs[index]] = calls[index]
    end
    if scope.list then
      Taps.tap_transactions(given, by_message)
    end
    self.running[worker] = self.running[worker] + 1
    local stolen, alone = self:stolen(worker, consumer), attempts[1].delivery.alone
    local _ <close> = on_close(function(_, fault)
      local cause = scope.stopped or failure or (type(fault) == "table" and fault.value) ---@type any
      local code, now = errors.is(cause) and cause.code, worker.loop.now()
      self.running[worker] = self.running[worker] - 1
      local robbed = self:stolen(worker, consumer) - stolen > (now - calls[1].began_at) / 2
      local crowded = (self.running[worker] > 0 or not alone) and faults.is_memory(faults.fault(cause or fault))
      local excused = is_outage(cause)
        or is_deferral(cause)
        or code == "interrupted"
        or code == "waiting"
        or code == "undoing"
        or (code == "timeout" and (calls[1].stuck or robbed))
        or crowded
      for index, call in ipairs(calls) do
        local verdict = attempts[index].verdict
        -- The failure of a longer list is no message's own.
        local own = verdict and not is_deferral(verdict.value) or not (verdict or succeeded or excused or calls[2])
        call.ended_at, call.story.charges = now, call.story.charges + (own and not call.tried and 1 or 0)
      end
    end)
    local result, err = handler(given)
    if calls[1].tried and self.spoiler and self.spoiler:chance(0.5) then
      result, err = false, "the canary is faulty"
    end
    succeeded, failure = not (result == false or (result == nil and err ~= nil)), err
    for index, call in ipairs(succeeded and not steps.undoing(scope) and calls or {}) do
      writes[index](msgs[index], "SET", Taps.WITNESS, call.number)
    end
    return result, err
  end
end

---Stages the witness of a run that is to commit although its handler has not returned.
---@private
---@param attempt moonpost.Attempt
function Taps:end_call(attempt)
  local cause = attempt.stopped ---@type any
  if attempt.ending or (attempt.wait and cause and cause.code == "waiting") then
    -- The handler of a message that an operator has cancelled is not called.
    local call = self.calls[attempt] or self:begin_call(attempt, Message.new(attempt))
    call.ended_at = call.ended_at or call.began_at
    workflow_taps.note_ending(call, attempt)
    table.insert(steps.staged(attempt).writes, { "SET", Taps.WITNESS, tostring(call.number) })
  end
end

---@private
---@param app moonpost.AppSpec
function Taps:tap_app(app)
  for name, spec in pairs(app.consumers) do
    local identify = spec.id
    spec.handler = self:handler(name, spec.handler)
    workflow_taps.tap_awaits(self.history, name, spec)
    spec.id = identify
      and function(msg)
        local called, err = identify(msg)
        if type(called) == "string" or type(called) == "number" then
          local spelled = type(called) == "number" and math.tointeger(called) or called
          self.history:name(name, msg.routing_key, msg.id or "", tostring(spelled))
        end
        return called, err
      end
  end
end

---@private
---@param worker any
function Taps:tap_sends(worker)
  local producer, outbox, world = worker.producer, worker.producer.outbox, self.world
  local send, cancel = producer.send, outbox.cancel
  function producer.send(_, envelope, confirm)
    local noted, call, since =
      self.history:send(envelope.route, envelope.id), self.calls[guard.scope().attempt], world.now
    local _ <close> = call and on_close(function()
      call.stuck = world.now - since > STUCK_SECONDS
    end)
    noted.offered = true
    self:note_place(noted, envelope.intent, envelope.delay or envelope.due_at)
    local accepted, err = send(producer, envelope, confirm)
    noted.accepted, noted.ended = noted.accepted or accepted, noted.ended or accepted and self.history:moment()
    self.trace:add(worker.host.hostname, "send of %s on %s: %s", noted.id, noted.route, err or "accepted")
    return accepted, err
  end
  function outbox.cancel(_, route, id, ...)
    self.history:send(route, id).cancelled = true
    return cancel(outbox, route, id, ...)
  end
end

---For a worker that is connected and has not started.
---@param worker any
function Taps:tap_worker(worker)
  local adopt, hear, token, tapped = worker.adopt, worker.releases.hear, worker.ids.token, nil
  -- A canary's generation is adopted too when it is promoted.
  local function tap(generation)
    if generation ~= tapped then
      tapped = generation
      self:tap_app(generation.app)
    end
  end
  self.running[worker], self.spun[worker] = 0, {}
  function worker.adopt(_, generation)
    tap(generation)
    self.adopted[generation:code().app] = generation.app
    adopt(worker, generation)
  end
  function worker.releases.hear(...)
    local canary = hear(...)
    if canary then
      local begin = canary.begin
      function canary.begin(_, generation)
        tap(generation)
        begin(canary, generation)
      end
    end
    return canary
  end
  function worker.ids.token(ids)
    local made = token(ids)
    self.minted[made:sub(#AHEAD + 1)] = self.history:moment()
    return made
  end
  worker.events:subscribe("simulation", {
    ended = function(delivery)
      self:end_call(delivery.attempt)
    end,
  })
  self:tap_sends(worker)
end

---@param redis moonpost.testing.Redis
function Taps:tap_redis(redis)
  local history = self.history
  function redis.monitor(words, _, script_key)
    -- The app's own scripts are none of our business. The ledger's are given their partition's prefix.
    local key = script_key and script_key:find "^{[^}]*:%d+}:$" and words[2]
    if key == Taps.WITNESS then
      local call = history.calls[tonumber(words[3])]
      local how = call.parks and " up to wait " .. call.wait.name or call.ending and " as " .. call.ending or ""
      history:commit(call, redis:milliseconds() / 1000, self.world.now)
      self.trace:add("redis", "commits %s for %s%s", call.story.id, call.story.consumer, how)
    elseif key and words[1] == "HSET" and key:find "}:outbox$" then
      local send = self.debounced[words[3]:sub(1, 14)]
      if send then
        send.ended = send.ended or history:moment()
      end
    elseif key and not key:find "^{[^}]*:%d+}:" then
      local command = History.command(words)
      history.applied[command] = (history.applied[command] or 0) + 1
    elseif key then
      workflow_taps.note_event(history, words)
    end
  end
end

return Taps
