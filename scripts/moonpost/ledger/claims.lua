-- One consumer's claims: leases and their renewal, attempts, steps, and the commit.

local Outbox = require "moonpost.ledger.outbox"
local duration = require "moonpost.duration"
local text = require "moonpost.text"

local milliseconds = duration.milliseconds

---@alias moonpost.Verdict "run"|"done"|"stale"|"busy"|"spent"|"crashed"|"early"|"suspect"

---@class moonpost.AttemptError
---@field attempt integer
---@field at number
---@field error string

---@class moonpost.Notes
---@field errors moonpost.AttemptError[] Of the present round: the first 19, and the last.
---@field steps table<string, string> Each finished step's result, as JSON.
---@field uncertain? string A once step that was started and not finished.

---@class moonpost.ClaimState: moonpost.Notes
---@field done boolean
---@field known boolean It has been claimed, and is not resolved.
---@field lease number Seconds left.
---@field round integer
---@field attempts integer
---@field lapses integer
---@field retry_in number

---Hears whether a commit was the first, and the error of a refused write.
---@alias moonpost.OnCommitted fun(delivery: moonpost.Delivery, first: boolean, refusal: string?)

---@class moonpost.Claims
---@field spec moonpost.ConsumerSpec
---@field held table<string, moonpost.Delivery> By digest.
---@field package claimed moonpost.Stage
---@field package committed moonpost.OnCommitted
---@field package ledger moonpost.Ledger
---@field package claims table<integer, moonpost.Batch>
---@field package commits table<integer, moonpost.Batch>
---@field package fails table<integer, moonpost.Batch>
---@field package renewals table<integer, moonpost.Batch>
---@field package renewal? moonpost.Timer
local Claims = {}
Claims.__index = Claims

---@package
function Claims:renew()
  self.renewal = nil
  local renewals, ledger, waiting = self.renewals, self.ledger, {}
  for partition = 0, ledger.partitions - 1 do
    -- While Redis is away one renewal waits; more would only pile up.
    waiting[partition] = renewals[partition].running
  end
  for _, digest in ipairs(text.keys(self.held)) do
    local partition = ledger:partition(digest)
    if not waiting[partition] then
      renewals[partition]:add { digest, self.held[digest].token }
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

---@package
---@param deliveries moonpost.Delivery[]
---@param partition integer
function Claims:claim_batch(deliveries, partition)
  local spec, count, token, held = self.spec, #deliveries, self.ledger.ids:token(), self.held
  local lease, alone = milliseconds(spec.lease), deliveries[1].alone and 1 or 0
  local command =
    self.ledger:command("claim", partition, spec.name, token, lease, #spec.retry + 1, spec.crashes, alone, count)
  for index = 1, count do
    command[11 + index] = deliveries[index].digest
  end
  for index = 1, count do
    local round = deliveries[index].round
    if round then
      command[#command + 1] = index
      command[#command + 1] = round
    end
  end
  local reply, at = self.ledger:send(command), 1
  for index = 1, count do
    local delivery, verdict, number = deliveries[index], "run", nil
    if reply[at] == index then
      verdict, number, at = reply[at + 1], reply[at + 2], at + 3
    end
    if verdict == "run" then
      delivery.token, held[delivery.digest] = token, delivery
    end
    self.claimed:push(delivery, verdict, number)
  end
  self:keep_renewing()
end

---@param command table
---@param index integer
---@param delivery moonpost.Delivery
local function append_staged(command, index, delivery)
  local staged = delivery.staged --[[@as moonpost.Staged]]
  table.move({ index, delivery.name or delivery.id, delivery.routing_key, #staged.sends }, 1, 4, #command + 1, command)
  for _, envelope in ipairs(staged.sends) do
    Outbox.append(command, envelope)
  end
  command[#command + 1] = #staged.writes
  for _, write in ipairs(staged.writes) do
    command[#command + 1] = #write
    table.move(write, 1, #write, #command + 1, command)
  end
end

---@package
---@param deliveries moonpost.Delivery[]
---@param partition integer
function Claims:commit_batch(deliveries, partition)
  local count = #deliveries
  local command = self.ledger:command("commit", partition, self.spec.name, milliseconds(self.spec.dedupe), count)
  for index = 1, count do
    command[7 + index] = deliveries[index].digest
  end
  for index = 1, count do
    if deliveries[index].staged then
      append_staged(command, index, deliveries[index])
    end
  end
  local reply, at = self.ledger:send(command), 1
  for index = 1, count do
    local delivery, outcome = deliveries[index], nil
    if reply[at] == index then
      outcome, at = reply[at + 1], at + 2
    end
    self:let_go(delivery)
    self.committed(delivery, outcome ~= "duplicate", outcome ~= "duplicate" and outcome or nil)
  end
end

---@param ledger moonpost.Ledger
---@param spec moonpost.ConsumerSpec
---@param claimed moonpost.Stage Gets each delivery with its verdict and number; see redis/claim.lua.
---@param committed moonpost.OnCommitted
---@return moonpost.Claims
function Claims.new(ledger, spec, claimed, committed)
  local self =
    setmetatable({ ledger = ledger, spec = spec, held = {}, claimed = claimed, committed = committed }, Claims)
  self.claims = ledger:batches(function(deliveries, partition)
    self:claim_batch(deliveries, partition)
  end)
  self.commits = ledger:batches(function(deliveries, partition)
    self:commit_batch(deliveries, partition)
  end)
  self.fails = ledger:script_batches("fail", function()
    return spec.name
  end)
  self.renewals = ledger:script_batches("renew", function()
    return spec.name, milliseconds(self.spec.lease)
  end)
  return self
end

---Does not wait. On "run" the delivery holds a lease, which is renewed until `commit` or `fail`.
---@param delivery moonpost.Delivery
function Claims:claim(delivery)
  local digest = delivery.digest
  if self.held[digest] then
    return self.claimed:push(delivery, "busy", 0)
  end
  self.claims[self.ledger:partition(digest)]:add(delivery)
end

---@package
---@param delivery moonpost.Delivery
function Claims:let_go(delivery)
  local held, digest = self.held, delivery.digest
  if held[digest] == delivery then
    held[digest] = nil
  end
end

---Does not wait.
---@param delivery moonpost.Delivery
function Claims:commit(delivery)
  local staged = delivery.staged
  self.commits[self.ledger:partition(delivery.digest)]:add(delivery, staged and staged.bytes)
end

---@param delivery moonpost.Delivery
---@param kind "retry"|"final"|"free"
---@param wait number Seconds until the message may run again.
---@param reason string
---@return boolean ours False if the lease had passed to another.
function Claims:fail(delivery, kind, wait, reason)
  local entry = { delivery.digest, delivery.token, kind, milliseconds(wait), reason }
  local ours = self.fails[self.ledger:partition(delivery.digest)]:call(entry) == 1
  self:let_go(delivery)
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
  local notes = reply[8]
  for at = 1, #notes, 2 do
    local kind, name = notes[at]:match "^(%a+):(.*)$"
    local round, attempt, time, reason = notes[at + 1]:match "^(%d+) (%d+) (%d+) (.*)$"
    if kind == "step" then
      state.steps[name] = notes[at + 1]
    elseif kind == "started" then
      state.uncertain = name
    elseif tonumber(round) == state.round then
      state.errors[#state.errors + 1] = { attempt = tonumber(attempt), at = time / 1000, error = reason }
    end
  end
  table.sort(state.errors, function(a, b)
    return a.attempt < b.attempt
  end)
  return state
end

return Claims
