-- Gathers the claims and the commits of all of a process's consumers, so that one script call serves them all.
--
-- A call holds groups. A group is the deliveries of one consumer in one partition, which take the same arguments.

local ClaimState = require "moonpost.ledger.claim_state"
local Outbox = require "moonpost.ledger.outbox"
local duration = require "moonpost.duration"

local milliseconds = duration.milliseconds

-- Redis's Lua can spread about 8,000 values into one call, and a script must stay short.
local GROUP_SIZE, CALL_SIZE = 500, 1000
-- How many staged bytes count as much as one delivery.
local STAGED_BYTES = 4096
-- A larger commit takes a line of its own, so that small ones do not wait for its upload.
local LARGE_BYTES = 1024 * 1024
-- A lease with this mark was taken ahead of a free slot, so its lapse is no sign that the message kills workers.
local AHEAD = "next"

---@alias moonpost.Verdict "run"|"done"|"waiting"|"stale"|"busy"|"spent"|"crashed"|"early"|"suspect"

---What a claim found, unless it simply took a first lease.
---@class moonpost.ClaimFinding
---@field verdict moonpost.Verdict
---@field seconds? number For "early": until its retry is due.
---@field history? moonpost.ClaimState For "run".

---"ahead" of a free slot, or "alone" in its worker.
---@alias moonpost.ClaimManner "ahead"|"alone"

---How a commit ended, unless it simply succeeded.
---@class moonpost.CommitOutcome
---@field duplicate? boolean Another run had committed.
---@field overtaken? boolean It has not committed, since another run has begun a wait or holds the lease.
---@field repeated? boolean Its wait had begun with this very commit, whose reply was lost.
---@field refusal? string It has committed, but Redis refused a staged write.
---@field too_large? string It has not committed, and never can.

local OUTCOMES = { duplicate = { duplicate = true }, overtaken = { overtaken = true }, repeated = { repeated = true } }

---@class moonpost.ClaimGroup
---@field claims moonpost.Claims
---@field deliveries moonpost.Delivery[]
---@field manner? moonpost.ClaimManner
---@field sent? boolean It takes no more deliveries.
---@field room integer
---@field token? string
---@field results? table<integer, any>

---@class moonpost.ClaimBatches
---@field private ledger moonpost.Ledger
---@field private claims table<integer, moonpost.Batch>
---@field private commits table<integer, moonpost.Batch>
---@field private large_commits table<integer, moonpost.Batch>
---@field private claiming table<moonpost.Claims, table<integer, moonpost.ClaimGroup>> The newest groups, by partition.
---@field private committing table<moonpost.Claims, table<integer, moonpost.ClaimGroup>>
local ClaimBatches = {}
ClaimBatches.__index = ClaimBatches

local Newest = {
  __mode = "k",
  __index = function(newest, claims)
    newest[claims] = {}
    return newest[claims]
  end,
}

---Closes a group, and appends its digests to a command, after their count.
---@param command table
---@param group moonpost.ClaimGroup
local function append_digests(command, group)
  local deliveries, last = group.deliveries, #command + 1
  group.sent, group.results, command[last] = true, {}, #deliveries
  for index = 1, #deliveries do
    command[last + index] = deliveries[index].digest
  end
end

---@param command table
---@param ... string|number
local function append(command, ...)
  table.move({ ... }, 1, select("#", ...), #command + 1, command)
end

---@private
---@param groups moonpost.ClaimGroup[]
---@param partition integer
function ClaimBatches:send_claims(groups, partition)
  local ledger = self.ledger
  local command = ledger:command("claim", partition)
  for _, group in ipairs(groups) do
    local spec, token = group.claims.spec, ledger.ids:token()
    group.token = group.manner == "ahead" and AHEAD .. token:sub(#AHEAD + 1) or token
    local last, alone = #command, group.manner == "alone" and 1 or 0
    command[last + 1], command[last + 2], command[last + 3] = spec.name, group.token, milliseconds(spec.lease)
    command[last + 4], command[last + 5], command[last + 6] = #spec.retry + 1, spec.crashes, alone
    append_digests(command, group)
    local deliveries, count_at = group.deliveries, #command + 1
    command[count_at] = 0
    for index = 1, #deliveries do
      if deliveries[index].round then
        append(command, index, deliveries[index].round)
        command[count_at] = command[count_at] + 1
      end
    end
  end
  local reply = ledger:send(command)
  for at = 1, #reply, 4 do
    local group, place, verdict, detail = groups[reply[at]], reply[at + 1], reply[at + 2], reply[at + 3]
    local history = verdict == "run" and ClaimState.read(detail, group.deliveries[place].workflow) or nil
    group.results[place] = { verdict = verdict, history = history, seconds = not history and detail / 1000 or nil }
  end
  for _, group in ipairs(groups) do
    local deliveries = group.deliveries
    group.deliveries = nil
    group.claims:claimed(deliveries, group.results, group.token --[[@as string]])
  end
end

---@param command table
---@param index integer
---@param delivery moonpost.Delivery
local function append_staged(command, index, delivery)
  local staged = delivery.staged --[[@as moonpost.Staged]]
  append(command, index, delivery.name or delivery.id, delivery.routing_key, #staged.sends)
  for _, envelope in ipairs(staged.sends) do
    Outbox.append(command, envelope)
  end
  command[#command + 1] = #staged.writes
  for _, write in ipairs(staged.writes) do
    command[#command + 1] = #write
    table.move(write, 1, #write, #command + 1, command)
  end
end

---@param command table
---@param index integer
---@param delivery moonpost.Delivery
local function append_workflow(command, index, delivery)
  local staged = delivery.staged --[[@as moonpost.Staged]]
  local wait, last = staged.wait, #command
  command[last + 1], command[last + 2], command[last + 3] = index, staged.after, delivery.token
  command[last + 4], command[last + 5] = wait and wait.entry.token or "", wait and (wait.timed and "T" or "O") or ""
  command[last + 6] = wait and wait.seconds and milliseconds(wait.seconds) or ""
  command[last + 7] = wait and wait.record or ""
end

---Appends a count, and that many deliveries.
---@param command table
---@param deliveries moonpost.Delivery[]
---@param places integer[]
---@param append_one fun(command: table, index: integer, delivery: moonpost.Delivery)
local function append_all(command, deliveries, places, append_one)
  command[#command + 1] = #places
  for at = 1, #places do
    append_one(command, places[at], deliveries[places[at]])
  end
end

---@private
---@param groups moonpost.ClaimGroup[]
---@param partition integer
function ClaimBatches:send_commits(groups, partition)
  local command = self.ledger:command("commit", partition)
  for _, group in ipairs(groups) do
    local spec, deliveries, last = group.claims.spec, group.deliveries, #command
    command[last + 1], command[last + 2] = spec.name, milliseconds(spec.dedupe)
    append_digests(command, group)
    local workflows, stagers = {}, {}
    for index = 1, #deliveries do
      local staged = deliveries[index].staged
      if staged then
        stagers[#stagers + 1] = (staged.sends[1] or staged.writes[1]) and index or nil
        workflows[#workflows + 1] = staged.after and index or nil
      end
    end
    append_all(command, deliveries, workflows, append_workflow)
    append_all(command, deliveries, stagers, append_staged)
  end
  local reply, err = self.ledger:offer(command)
  if err and (groups[2] or groups[1].deliveries[2]) then
    return self:commit_singly(groups, partition)
  end
  groups[1].results[1] = err and { too_large = err.message }
  for at = 1, err and 0 or #reply, 3 do
    local outcome = reply[at + 2]
    groups[reply[at]].results[reply[at + 1]] = OUTCOMES[outcome] or { refusal = outcome }
  end
  for _, group in ipairs(groups) do
    local deliveries = group.deliveries
    group.deliveries = nil
    group.claims:committed(deliveries, group.results)
  end
end

---Finds out which commit of a call was too large for Redis.
---@private
---@param groups moonpost.ClaimGroup[]
---@param partition integer
function ClaimBatches:commit_singly(groups, partition)
  for _, group in ipairs(groups) do
    for _, delivery in ipairs(group.deliveries) do
      local single = { claims = group.claims, deliveries = { delivery } }
      self:send_commits({ single }, partition)
    end
    group.deliveries = nil
  end
end

---Groups grow while they wait, so a batch is cut into calls only when its turn has come.
---@private
---@param send fun(self: moonpost.ClaimBatches, groups: moonpost.ClaimGroup[], partition: integer)
---@return table<integer, moonpost.Batch>
function ClaimBatches:batches(send)
  return self.ledger:batches(function(groups, partition)
    local first, size = 1, 0
    for index, group in ipairs(groups) do
      size = size + GROUP_SIZE - group.room
      if size >= CALL_SIZE or index == #groups then
        send(self, table.move(groups, first, index, 1, {}), partition)
        first, size = index + 1, 0
      end
    end
  end)
end

---@param ledger moonpost.Ledger
---@return moonpost.ClaimBatches
function ClaimBatches.new(ledger)
  local self = setmetatable({ ledger = ledger }, ClaimBatches)
  self.claiming, self.committing = setmetatable({}, Newest), setmetatable({}, Newest)
  self.claims, self.commits = self:batches(self.send_claims), self:batches(self.send_commits)
  self.large_commits = self:batches(self.commit_singly)
  return self
end

---@param batch moonpost.Batch
---@param claims moonpost.Claims
---@return moonpost.ClaimGroup
local function new_group(batch, claims)
  local group = { claims = claims, deliveries = {}, room = GROUP_SIZE, sent = false, manner = nil, results = nil }
  batch:add(group)
  return group
end

---Adds deliveries to their consumer's newest groups. Does not wait.
---@param claims moonpost.Claims
---@param deliveries moonpost.Delivery[]
---@param manner? moonpost.ClaimManner
function ClaimBatches:claim(claims, deliveries, manner)
  local ledger, newest, first = self.ledger, self.claiming[claims], 1
  while deliveries[first] do
    local partition = ledger:partition(deliveries[first].digest)
    local group = newest[partition]
    if not group or group.sent or group.room == 0 then
      group = new_group(self.claims[partition], claims)
      newest[partition] = group
    end
    -- Only with a single partition do those that follow belong to the same one.
    local count = ledger.partitions == 1 and math.min(#deliveries - first + 1, group.room) or 1
    table.move(deliveries, first, first + count - 1, #group.deliveries + 1, group.deliveries)
    first, group.room, group.manner = first + count, group.room - count, manner or group.manner
  end
end

---Adds a delivery to its consumer's newest group. Does not wait.
---@param claims moonpost.Claims
---@param delivery moonpost.Delivery
function ClaimBatches:commit(claims, delivery)
  local staged, partition, weight = delivery.staged, self.ledger:partition(delivery.digest), 1
  local newest, batches = self.committing[claims], self.commits
  if staged then
    weight = 1 + staged.bytes // STAGED_BYTES
    if staged.bytes > LARGE_BYTES then
      newest, batches = {}, self.large_commits
    end
  end
  local group = newest[partition]
  if not group or group.sent or group.room < weight then
    group = new_group(batches[partition], claims)
    newest[partition] = group
  end
  local members = group.deliveries
  members[#members + 1], group.room = delivery, group.room - weight
end

return ClaimBatches
