-- The items of `msg:gather` and their outcomes. Both lie in the partition of the message that gathers:
--
--   items:<consumer>:<digest>      the outbox records of the items that are not yet sent
--   gathered:<consumer>:<digest>   by the wait's token: each item's outcome, how many are left, and their bytes

local Envelope = require "moonpost.message.envelope"
local errors = require "moonpost.errors"

-- These keep each call to a few milliseconds of Redis's time.
local CHUNK, CHUNK_BYTES, READ_CHUNK = 500, 1024 * 1024, 250

---@class moonpost.Gathers
---@field private ledger moonpost.Ledger
---@field private outcomes table<integer, moonpost.Batch>
local Gathers = {}
Gathers.__index = Gathers

---For one gather's items, and again for their outcomes.
Gathers.MAX_BYTES = 64 * 1024 * 1024

---@param ledger moonpost.Ledger
---@return moonpost.Gathers
function Gathers.new(ledger)
  local outcomes = ledger:script_batches("waits_outcomes", function()
    return Gathers.MAX_BYTES
  end)
  return setmetatable({ ledger = ledger, outcomes = outcomes }, Gathers)
end

---Stores the items, in place of any that an earlier run has left. None is sent before the wait has begun.
---@param delivery moonpost.Delivery
---@param wait moonpost.JournalEntry
---@param item fun(index: integer): moonpost.Envelope
---@return boolean ours False if the lease has passed to another.
function Gathers:store(delivery, wait, item)
  local ledger, digest, stored = self.ledger, delivery.digest, 0
  while stored < wait.count do
    local command, room = ledger:command("waits_items", ledger:partition(digest), "add", delivery.consumer), CHUNK_BYTES
    table.move({ digest, delivery.token, wait.token, wait.count, stored }, 1, 5, #command + 1, command)
    local last = math.min(wait.count, stored + CHUNK)
    while stored < last and room > 0 do
      local record = ledger.ids:token() .. Envelope.write(item(stored + 1))
      command[#command + 1], stored, room = record, stored + 1, room - #record
    end
    if ledger:send(command) ~= 1 then
      return false
    end
  end
  return true
end

---Moves the next items to the outbox.
---@param consumer string
---@param digest string
---@param token string
---@return boolean more
function Gathers:send(consumer, digest, token)
  local ledger = self.ledger
  return ledger:call("waits_items", ledger:partition(digest), "send", consumer, digest, token, CHUNK, CHUNK_BYTES) > 0
end

---@param mark moonpost.ItemMark
---@param outcome string
---@return boolean last It has ended the wait.
function Gathers:report(mark, outcome)
  local entry = { mark.consumer, mark.digest, mark.token, mark.index, outcome }
  return self.outcomes[self.ledger:partition(mark.digest)]:call(entry, #outcome) == 1
end

---@private
---@param consumer string
---@param digest string
---@return string key That of the outcomes.
function Gathers:key(consumer, digest)
  return ("%sgathered:%s:"):format(self.ledger:prefix(self.ledger:partition(digest)), consumer) .. digest
end

---@param consumer string
---@param digest string
---@param wait moonpost.JournalEntry
---@param deadline number It raises if Redis stays away until then.
---@return integer count Of the items that have no outcome yet.
function Gathers:pending(consumer, digest, wait, deadline)
  local reply = errors.check(self.ledger:send({ "HMGET", self:key(consumer, digest), wait.token .. "left" }, deadline))
  return math.tointeger(tonumber(reply[1] or "")) or 0
end

---Records an outcome for a wait that has ended, as the test kit does before it delivers that message.
---@param mark moonpost.ItemMark
---@param outcome string
function Gathers:seed(mark, outcome)
  self.ledger:send { "HSET", self:key(mark.consumer, mark.digest), mark.token .. mark.index, outcome }
end

---Calls `visit` for each item that has an outcome.
---@param consumer string
---@param digest string
---@param wait moonpost.JournalEntry
---@param visit fun(index: integer, outcome: string)
function Gathers:read(consumer, digest, wait, visit)
  local ledger, key = self.ledger, self:key(consumer, digest)
  for first = 1, wait.count, READ_CHUNK do
    local command = { "HMGET", key }
    for index = first, math.min(wait.count, first + READ_CHUNK - 1) do
      command[#command + 1] = wait.token .. index
    end
    local outcomes = ledger:send(command)
    for place = 1, #command - 2 do
      if type(outcomes[place]) == "string" then
        visit(first + place - 1, outcomes[place])
      end
    end
  end
end

return Gathers
