-- Which failure records a request means, read a small page at a time so that messages pass in between.

local Failures = require "moonpost.ledger.failures"
local errors = require "moonpost.errors"
local text = require "moonpost.text"

local REDIS_SECONDS = 5

---@class moonpost.Selection
---@field query moonpost.FailureQuery
---@field scanned integer
---@field finished boolean
---@field private worker moonpost.Worker
---@field private words? string
---@field private consumer? string
local Selection = {}
Selection.__index = Selection

---A cause is any bytes, so the API names it in hex.
---@param hex string
---@return string
local function cause_of(hex)
  if not hex:find "^%x+$" or #hex % 2 == 1 then
    errors.raise("invalid", "cause: %s is not one from /api/causes", text.quote(hex))
  end
  return text.unhex(hex)
end

---@param worker moonpost.Worker
---@param given { status: string?, cause: string?, consumer: string?, q: string?, cursor: number?, before: number? }
---@return moonpost.Selection
function Selection.new(worker, given)
  local query = { cause = given.cause and cause_of(given.cause) }
  for _, status in ipairs(Failures.STATUSES) do
    query.statuses = status == (given.status or "failed") and { status } or query.statuses
  end
  if not query.statuses or (query.cause and query.statuses[1] ~= "failed") then
    errors.raise("invalid", "status: give failed, replaying or success; only failed records have a cause")
  end
  local cursor = given.cursor or given.before and given.before * 1e6 + 1.5
  query.cursor = cursor and (math.tointeger(cursor // 1) or errors.raise("invalid", "%s is out of range", cursor))
  local words = given.q and given.q:lower()
  return setmetatable(
    { worker = worker, query = query, words = words, consumer = given.consumer, scanned = 0, finished = false },
    Selection
  )
end

---@param record moonpost.FailureRecord
---@return boolean
function Selection:matches(record)
  local owner, query = record.consumer or record.route or "", self.query
  if
    record.status ~= query.statuses[1]
    or (query.cause or record.cause) ~= record.cause
    or (self.consumer or owner) ~= owner
  then
    return false
  end
  local searched = self.words and table.concat({ record.id, owner, record.routing_key or "", record.error }, "\n")
  return not searched or searched:lower():find(self.words, 1, true) ~= nil
end

---@param most integer How many records to look at.
---@return moonpost.FailureRecord[] matching Newest first.
function Selection:page(most)
  local worker, matching = self.worker, {}
  local records, cursor = worker.failures:page(self.query, most, worker.loop.now() + REDIS_SECONDS)
  self.query.cursor, self.finished, self.scanned = cursor, not cursor, self.scanned + #records
  for _, record in ipairs(records) do
    matching[#matching + 1] = self:matches(record) and record or nil
  end
  return matching
end

return Selection
