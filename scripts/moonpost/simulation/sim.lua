-- The `sim` that a workload and its invariants get: work to schedule, stubs, chance, and what came of it all.

local Envelope = require "moonpost.message.envelope"
local Inspector = require "moonpost.testing.inspector"
local errors = require "moonpost.errors"
local foreign = require "moonpost.testing.foreign"
local guard = require "moonpost.app.guard"
local list = require "moonpost.testing.list"
local moonpost = require "moonpost"
local outgoing = require "moonpost.message.outgoing"
local schema = require "moonpost.app.schema"
local text = require "moonpost.text"
local webhook = require "moonpost.testing.webhook"

---@param err any
---@return boolean expected Whether a fault can make a call raise it.
local function is_expected(err)
  return errors.is(err) and (err.code == "unavailable" or err.code == "refused")
end

---@class moonpost.simulation.Sim
---@field seed integer
---@field random moonpost.testing.Random The only chance that a workload or a stub may use.
---@field http moonpost.testing.Http
---@field mail moonpost.testing.Mail
---@field sql moonpost.testing.Sql
---@field redis moonpost.testing.Redis
---@field state table For the workload's own notes; empty at the start of each seed.
---@field private owner moonpost.simulation.Run
local Sim = {}
Sim.__index = Sim

---@param run moonpost.simulation.Run
---@param seed integer
---@return moonpost.simulation.Sim
function Sim.new(run, seed)
  local stubs = run.stubs.bindings
  return setmetatable({
    owner = run,
    seed = seed,
    random = run.world.random:fork(),
    http = stubs.http,
    mail = stubs.mail,
    sql = stubs.sql,
    redis = run.redis,
    state = {},
  }, Sim)
end

---Runs a function with the public API, on a worker and at a moment that the seed chooses. It is not run again if its
---worker dies, or if it raises because a server is away or refuses; any other error fails the seed.
---@param fn fun()
function Sim:run(fn)
  schema.callable(fn, "sim:run")
  local run = self.owner
  run:schedule(run:any_time(), function(worker)
    local ok, fault = guard.call({ worker = worker, generation = worker.generation, pinned = true }, fn)
    if not ok and not is_expected(fault.value) then
      run:fail("the workload runs", fault.text)
    end
  end)
end

---`moonpost.send`, as `run` would call it.
---@param route string
---@param data any
---@param options? moonpost.SendOptions
function Sim:send(route, data, options)
  self:run(function()
    moonpost.send(route, data, options)
  end)
end

---`moonpost.transaction`, as `run` would call it. The message must arrive if `fn` commits, and not if it rolls back.
---@param route string
---@param id string|integer
---@param fn fun(id: string): any, any
function Sim:transaction(route, id, fn)
  local run = self.owner
  self:run(function()
    local send, began = run.history:send(route, outgoing.id(run.app, id)), run.world.now
    local offered = send.offered
    send.withheld = "its transaction did not commit"
    local sent = moonpost.transaction(route, id, function(...)
      send.offered = true
      local data, err = fn(...)
      local committed = data and data ~= moonpost.ROLLED_BACK
      -- A worker that dies now is covered only by a check that has yet to fall due.
      local timely = run.world.now - began < run.app.routes[route].check_after[1]
      send.offered, send.accepted = offered or data ~= moonpost.ROLLED_BACK, send.accepted or (committed and timely)
      run.trace:add("workload", "transaction %s %s", send.id, committed and "commits" or "rolls back")
      return data, err
    end)
    send.accepted = send.accepted or sent ~= nil
  end)
end

---Posts to a webhook, as `run` would. The message must arrive if the answer is 202.
---@param name string
---@param request moonpost.testing.WebhookPost|fun(): moonpost.testing.WebhookPost A function is called at that moment.
function Sim:webhook(name, request)
  self:run(function()
    local worker = guard.scope().worker
    if not worker.app.webhooks[name] then
      errors.raise("invalid", "unknown webhook %s (%s)", text.quote(name), text.suggest(name, worker.app.webhooks))
    end
    webhook(worker, name, type(request) == "function" and request() or request --[[@as table]])
  end)
end

---Publishes as a client that knows nothing of Moonpost, at a moment that the seed chooses.
---@param message moonpost.testing.Foreign
function Sim:publish(message)
  local run = self.owner
  run:schedule(run:any_time(), function()
    local ok, err = pcall(foreign.publish, run.broker, message)
    if not ok and not is_expected(err) then
      run:fail("the workload runs", tostring(err))
    end
  end)
end

---For a handler or a hook: holds its worker's CPU for a span of virtual time, as a long computation would.
---@param span moonpost.Duration
function Sim:spin(span)
  self.owner:spin(schema.duration "0s"(span, "sim:spin"))
end

---@param run moonpost.simulation.Run
---@param consumer string
---@param status "done"|"undone"|"waiting"
---@return string[] ids Sorted.
local function ids_that_are(run, consumer, status)
  local ids = {}
  if not run.app.consumers[consumer] then
    errors.raise("invalid", "unknown consumer %s (%s)", text.quote(consumer), text.suggest(consumer, run.app.consumers))
  end
  for _, story in ipairs(run.history.stories) do
    local commit = story.commits[1]
    local found = commit and (commit.call.ending or "done") or story.stored and "done" or story.waiting and "waiting"
    ids[#ids + 1] = story.consumer == consumer and found == status and story.id or nil
  end
  table.sort(ids)
  return ids
end

---For invariants: the ids that a consumer has handled to the end, sorted.
---@param consumer string
---@return string[]
function Sim:done(consumer)
  return ids_that_are(self.owner, consumer, "done")
end

---For invariants: the ids that have ended as undone, sorted.
---@param consumer string
---@return string[]
function Sim:undone(consumer)
  return ids_that_are(self.owner, consumer, "undone")
end

---For invariants: the ids that are left in a wait with no timeout, sorted.
---@param consumer string
---@return string[]
function Sim:waiting(consumer)
  return ids_that_are(self.owner, consumer, "waiting")
end

---For invariants: what has been published to the callers that named this `reply_to`, oldest first.
---@param reply_to string
---@return moonpost.testing.Sent[]
function Sim:replies(reply_to)
  local run, route = self.owner, { name = Envelope.REPLY, exchange = "", routing_key = reply_to }
  return Inspector.sent(run.app, route --[[@as any]], run.broker.published, run.world.epoch)
end

---For invariants: whether the operator has discarded a message's failure record.
---@param consumer string
---@param id string
---@return boolean
function Sim:discarded(consumer, id)
  return list.filter(self.owner.history.stories, function(story)
    return story.consumer == consumer and story.id == id and story.discarded
  end)[1] ~= nil
end

---For invariants: the records that are left in the failed store, oldest first.
---@return moonpost.Failure[]
function Sim:failed()
  return list.filter(self.owner:failures(), function(failure)
    return failure.status ~= "success"
  end)
end

return Sim
