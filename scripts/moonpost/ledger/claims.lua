-- One consumer's claims: leases and their renewal, attempts, steps, and the commit.

local duration = require "moonpost.duration"
local text = require "moonpost.text"

local milliseconds = duration.milliseconds

---@type moonpost.ClaimFinding
local BUSY = { verdict = "busy", number = 0 }

---@class moonpost.AttemptError
---@field attempt integer
---@field at number
---@field error string

---@class moonpost.Notes
---@field errors moonpost.AttemptError[] Of the present round: the first 19, and the last.
---@field steps table<string, string> Each finished step's result, as JSON.
---@field step_places? table<string, integer> The order in which they finished.
---@field uncertain? string A once step that was started and not finished.
---@field raised? string Of the error that ended the present round: see message/raised.lua.

---@class moonpost.Deferrals
---@field count integer
---@field since number The first, in Unix seconds.
---@field reason string That of the last, as are the round and the attempts that were spent by then.
---@field round integer
---@field attempts integer

---@class moonpost.ClaimState: moonpost.Notes
---@field done boolean
---@field known boolean It has been claimed, and is not resolved.
---@field lease number Seconds left.
---@field round integer
---@field attempts integer
---@field lapses integer
---@field retry_in number
---@field deferred? moonpost.Deferrals
---@field deferring? boolean Its last run ended with a deferral.
---@field id? string Once an attempt has failed or deferred.
---@field lost boolean The scanner has found that it never came back.

---Hears how claims and commits ended. Neither may wait. The second argument has the exceptions, by place in the list.
---@class moonpost.ClaimListener
---@field claimed fun(self: any, deliveries: moonpost.Delivery[], findings: table<integer, moonpost.ClaimFinding>)
---@field committed fun(self: any, deliveries: moonpost.Delivery[], outcomes: table<integer, moonpost.CommitOutcome>)

---@class moonpost.Claims
---@field spec moonpost.ConsumerSpec
---@field package held table<string, moonpost.Delivery> By digest.
---@field package listener moonpost.ClaimListener
---@field package ledger moonpost.Ledger
---@field package batches moonpost.ClaimBatches
---@field package fails table<integer, moonpost.Batch>
---@field package renewals table<integer, moonpost.Batch>
---@field package renewal? moonpost.Timer
local Claims = {}
Claims.__index = Claims

---@return moonpost.Delivery[] deliveries Those that hold a lease.
function Claims:leased()
  local deliveries = {}
  for index, digest in ipairs(text.keys(self.held)) do
    deliveries[index] = self.held[digest]
  end
  return deliveries
end

---@package
function Claims:renew()
  self.renewal = nil
  local renewals, ledger, waiting = self.renewals, self.ledger, {}
  for partition = 0, ledger.partitions - 1 do
    -- While Redis is away one renewal waits; more would only pile up.
    waiting[partition] = renewals[partition].running
  end
  for _, delivery in ipairs(self:leased()) do
    local partition = ledger:partition(delivery.digest)
    if not waiting[partition] then
      renewals[partition]:add { delivery.digest, delivery.token }
    end
  end
  self:keep_renewing()
end

---@package
function Claims:keep_renewing()
  if not self.renewal and next(self.held) then
    local loop = self.ledger.loop
    self.renewal = (self.ledger.redis.link.trouble and loop.poll or loop.after)(
      loop,
      self.spec.lease / 3,
      self.renew,
      self
    )
  end
end

---@param ledger moonpost.Ledger
---@param batches moonpost.ClaimBatches
---@param spec moonpost.ConsumerSpec
---@param listener moonpost.ClaimListener
---@return moonpost.Claims
function Claims.new(ledger, batches, spec, listener)
  local self = setmetatable({ ledger = ledger, batches = batches, spec = spec, held = {}, listener = listener }, Claims)
  self.fails = ledger:script_batches("fail", function()
    return spec.name
  end)
  self.renewals = ledger:script_batches("renew", function()
    return spec.name, milliseconds(self.spec.lease)
  end)
  return self
end

---Takes up a reloaded consumer. Another `lease` applies at once, also to the leases that are held.
---@param spec moonpost.ConsumerSpec
function Claims:apply(spec)
  local changed = spec.lease ~= self.spec.lease
  self.spec = spec
  if changed and self.renewal then
    self.renewal:cancel()
    self:renew()
  end
end

---Does not wait. A delivery that is to run gets a lease, which is renewed until `commit` or `fail`.
---@param deliveries moonpost.Delivery[]
---@param manner? moonpost.ClaimManner
function Claims:claim(deliveries, manner)
  local held, free, busy, findings = self.held, {}, {}, {}
  for index = 1, #deliveries do
    local delivery = deliveries[index]
    if held[delivery.digest] then
      busy[#busy + 1], findings[#busy + 1] = delivery, BUSY
    else
      free[#free + 1] = delivery
    end
  end
  self.batches:claim(self, free, manner)
  if busy[1] then
    self.listener:claimed(busy, findings)
  end
end

---@param deliveries moonpost.Delivery[]
---@param findings table<integer, moonpost.ClaimFinding>
---@param token string
function Claims:claimed(deliveries, findings, token)
  local held = self.held
  for index = 1, #deliveries do
    local delivery, finding = deliveries[index], findings[index]
    if not finding or finding.verdict == "run" then
      delivery.token, held[delivery.digest] = token, delivery
    end
  end
  self:keep_renewing()
  self.listener:claimed(deliveries, findings)
end

---Does not wait.
---@param delivery moonpost.Delivery
function Claims:commit(delivery)
  self.batches:commit(self, delivery)
end

---@param deliveries moonpost.Delivery[]
---@param outcomes table<integer, moonpost.CommitOutcome>
function Claims:committed(deliveries, outcomes)
  local held = self.held
  for index = 1, #deliveries do
    local delivery, outcome = deliveries[index], outcomes[index]
    if held[delivery.digest] == delivery and not (outcome and outcome.too_large) then
      held[delivery.digest] = nil
    end
  end
  self.listener:committed(deliveries, outcomes)
end

---@param delivery moonpost.Delivery
---@param kind "retry"|"final"|"free"|"defer"
---@param wait number Seconds until the message may run again.
---@param reason string
---@param raised? string For a final one: see message/raised.lua.
---@return boolean ours False if the lease had passed to another.
function Claims:fail(delivery, kind, wait, reason, raised)
  local entry = { delivery.digest, delivery.token, kind, milliseconds(wait), reason, delivery.name or delivery.id }
  entry[7] = raised or ""
  local ours = self.fails[self.ledger:partition(delivery.digest)]:call(entry) == 1
  if self.held[delivery.digest] == delivery then
    self.held[delivery.digest] = nil
  end
  return ours
end

---@param delivery moonpost.Delivery
---@param action "start"|"clear"|"finish"
---@param name string
---@param result? string
---@return string|integer See redis/step.lua.
function Claims:step(delivery, action, name, result)
  local digest = delivery.digest
  return self.ledger:call(
    "step",
    self.ledger:partition(digest),
    self.spec.name,
    digest,
    delivery.token,
    action,
    name,
    result or ""
  )
end

---@param ledger moonpost.Ledger
---@param consumer string
---@param digest string
---@param deadline? number
---@return moonpost.ClaimState?
---@return moonpost.Error?
function Claims.inspect(ledger, consumer, digest, deadline)
  local reply, err = ledger:send(ledger:command("inspect", ledger:partition(digest), consumer, digest), deadline)
  if not reply then
    return nil, err
  end
  local state = { done = reply[1] == 1, known = reply[2] == 1, lease = reply[3] / 1000, round = reply[4] }
  state.attempts, state.lapses, state.retry_in, state.errors, state.steps = reply[5], reply[6], reply[7] / 1000, {}, {}
  state.lost = reply[9] == 1
  local notes = reply[8]
  for at = 1, #notes, 2 do
    local kind, name = notes[at]:match "^(%a+):(.*)$"
    local round, attempt, time, reason = notes[at + 1]:match "^(%d+) (%d+) (%d+) (.*)$"
    if kind == "step" then
      state.steps[name] = notes[at + 1]
    elseif kind == "place" then
      state.step_places = state.step_places or {}
      state.step_places[name] = tonumber(notes[at + 1])
    elseif kind == "deferred" then
      local value = notes[at + 1]
      state.deferred = state.deferred or {}
      state.deferred[name] = name == "reason" and value:sub(2) or name == "since" and value / 1000 or tonumber(value)
    elseif notes[at] == "id" then
      state.id = notes[at + 1]:sub(2)
    elseif notes[at] == "raised" then
      state.raised = notes[at + 1]:match(("^=%d (.+)$"):format(state.round))
    elseif kind == "started" then
      state.uncertain = name
    elseif tonumber(round) == state.round then
      state.errors[#state.errors + 1] = { attempt = tonumber(attempt), at = time / 1000, error = reason }
    end
  end
  state.deferring = state.deferred and state.deferred.round == state.round and state.deferred.attempts == state.attempts
  table.sort(state.errors, function(a, b)
    return a.attempt < b.attempt
  end)
  return state
end

---@param ledger moonpost.Ledger
---@param consumer string
---@param digests string[]
---@return table<string, true> unresolved Those of the messages that may still run again.
function Claims.unresolved(ledger, consumer, digests)
  local by_partition, unresolved = {}, {}
  for _, digest in ipairs(digests) do
    local partition = ledger:partition(digest)
    by_partition[partition] = by_partition[partition] or {}
    table.insert(by_partition[partition], digest)
  end
  for _, partition in ipairs(text.keys(by_partition)) do
    for _, digest in ipairs(ledger:call("unresolved", partition, consumer, table.unpack(by_partition[partition]))) do
      unresolved[digest] = true
    end
  end
  return unresolved
end

return Claims
