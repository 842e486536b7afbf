-- Which failure records a request means, read a small page at a time so that messages pass in between.

local Failures = require "moonpost.ledger.failures"
local errors = require "moonpost.errors"
local search = require "moonpost.message.search"
local text = require "moonpost.text"

local REDIS_SECONDS = 5

---@class moonpost.Selection
---@field query moonpost.FailureQuery
---@field scanned integer
---@field finished boolean
---@field private worker moonpost.Worker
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
  query.words = given.q and search.fold(given.q)
  return setmetatable(
    { worker = worker, query = query, consumer = given.consumer, scanned = 0, finished = false },
    Selection
  )
end

---Judges all but the searched text, which Redis looks for.
---@param record moonpost.FailureRecord
---@return boolean
function Selection:matches(record)
  local query = self.query
  return record.status == query.statuses[1]
    and (not query.cause or query.cause == record.cause)
    and (not self.consumer or self.consumer == (record.consumer or record.route))
end

---@param most integer
---@return moonpost.FailureRecord[] matching Newest first.
function Selection:page(most)
  local worker, matching = self.worker, {}
  local records, cursor, scanned = worker.failures:page(self.query, most, worker.loop.now() + REDIS_SECONDS)
  self.query.cursor, self.finished, self.scanned = cursor, not cursor, self.scanned + scanned
  for _, record in ipairs(records) do
    matching[#matching + 1] = self:matches(record) and record or nil
  end
  return matching
end

return Selection
