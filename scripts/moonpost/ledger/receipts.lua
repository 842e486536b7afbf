-- Receipts: which consumers have settled a message that was sent with check delivery.

local duration = require "moonpost.duration"
local errors = require "moonpost.errors"

-- Receipts outlast their app's checks: by a day, in case every checker is down when one falls due; and once they are
-- complete by less, for a second copy of the check that a fault has made.
local DOWNTIME_SECONDS, COMPLETE_SECONDS = 86400, 3 * 3600

---@class moonpost.Receipts
---@field private ledger moonpost.Ledger
---@field private adds table<integer, moonpost.Batch>
---@field private checks table<integer, moonpost.Batch>
local Receipts = {}
Receipts.__index = Receipts

---@param ledger moonpost.Ledger
---@param span fun(): number Seconds from a send to its last check.
---@return moonpost.Receipts
function Receipts.new(ledger, span)
  local adds = ledger:script_batches("receipts_add", function()
    return duration.milliseconds(span() + DOWNTIME_SECONDS)
  end)
  local checks = ledger:script_batches("receipts_check", function()
    return duration.milliseconds(span() + COMPLETE_SECONDS)
  end)
  return setmetatable({ ledger = ledger, adds = adds, checks = checks }, Receipts)
end

---Stores one consumer's receipts, and waits until that is done.
---@param consumer string
---@param digests string[]
function Receipts:add(consumer, digests)
  local last = {}
  for _, digest in ipairs(digests) do
    local partition = self.ledger:partition(digest)
    if last[partition] then
      self.adds[partition]:add(last[partition])
    end
    last[partition] = { digest, consumer }
  end
  -- A partition's batches run in order, so its last entry speaks for the others.
  for partition = 0, self.ledger.partitions - 1 do
    if last[partition] then
      self.adds[partition]:call(last[partition])
    end
  end
end

---@param digest string
---@param expect string[]
---@return boolean
function Receipts:complete(digest, expect)
  return self.checks[self.ledger:partition(digest)]:call { digest, table.concat(expect, "\n") } == 1
end

---@param ledger moonpost.Ledger
---@param digest string
---@param deadline? number
---@return string[] consumers
function Receipts.list(ledger, digest, deadline)
  local key = ledger:prefix(ledger:partition(digest)) .. "receipts:" .. digest
  local consumers = errors.check(ledger:send({ "SMEMBERS", key }, deadline))
  table.sort(consumers)
  return consumers
end

return Receipts
