-- One consumer's claims: leases and their renewal, attempts, steps, and the commit.

local ClaimState = require "moonpost.ledger.claim_state"
local duration = require "moonpost.duration"
local text = require "moonpost.text"

local milliseconds = duration.milliseconds

---@type moonpost.ClaimFinding
local BUSY = { verdict = "busy" }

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
---@field package steps table<integer, moonpost.Batch>
---@field package inspections table<integer, moonpost.Batch>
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

---@param digest string
---@return boolean
function Claims:holds(digest)
  return self.held[digest] ~= nil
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
  local function name()
    return spec.name
  end
  self.fails, self.steps = ledger:script_batches("fail", name), ledger:script_batches("step", name)
  self.inspections = ledger:script_batches "inspect"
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
  local held, free, count, busy, findings = self.held, {}, 0, {}, {}
  for index = 1, #deliveries do
    local delivery = deliveries[index]
    if held[delivery.digest] then
      busy[#busy + 1], findings[#busy + 1] = delivery, BUSY
    else
      count = count + 1
      free[count] = delivery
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
---@return string seed That of its staged ids, if it has any.
local function seed_of(delivery)
  local ids = delivery.attempt and delivery.attempt.ids
  return ids and ids.seed or ""
end

---@param delivery moonpost.Delivery
---@param kind "retry"|"final"|"free"|"defer"
---@param wait number Seconds until the message may run again.
---@param reason string
---@param raised? string For a final one: see message/raised.lua.
---@return boolean ours False if the lease had passed to another.
function Claims:fail(delivery, kind, wait, reason, raised)
  local entry = { delivery.digest, delivery.token, kind, milliseconds(wait), reason, delivery.name or delivery.id }
  entry[7], entry[8] = raised or "", seed_of(delivery)
  local ours = self.fails[self.ledger:partition(delivery.digest)]:call(entry) == 1
  if self.held[delivery.digest] == delivery then
    self.held[delivery.digest] = nil
  end
  return ours
end

---@param delivery moonpost.Delivery
---@param action "start"|"clear"|"finish"|"undo"
---@param name string
---@param value? string
---@param mark? string
---@return string|integer See redis/step.lua.
function Claims:step(delivery, action, name, value, mark)
  local digest = delivery.digest
  local entry = { digest, delivery.token, action, name, value or "", mark or "", seed_of(delivery) }
  return (self.steps[self.ledger:partition(digest)]:call(entry, #entry[5]))
end

---Waits out any outage.
---@param digest string
---@return moonpost.ClaimState
function Claims:state(digest)
  return ClaimState.read((self.inspections[self.ledger:partition(digest)]:call { self.spec.name, digest }))
end

---@param ledger moonpost.Ledger
---@param consumer string
---@param digest string
---@param deadline? number
---@return moonpost.ClaimState?
---@return moonpost.Error?
function Claims.inspect(ledger, consumer, digest, deadline)
  local reply, err = ledger:send(ledger:command("inspect", ledger:partition(digest), consumer, digest), deadline)
  return reply and ClaimState.read(reply[1]), err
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
