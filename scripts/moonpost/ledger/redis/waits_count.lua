-- Counts a consumer's workflows.
-- ARGV: consumer.
-- Returns: how many wait or are to run from their record; by how many ms the first is past its due time, and the first wait
--          for an event past its deadline; and how many wait for each list of events.
local ledger = ...
local records = ledger.prefix .. "waiting:" .. ARGV[1]

---@param index string
---@return number
local function lateness(index)
  return math.max(0, ledger.now - (tonumber(ledger.call("ZRANGE", index, 0, 0, "WITHSCORES")[2]) or ledger.now))
end

return {
  ledger.call("ZCARD", records .. ":due") + ledger.call("ZCARD", records .. ":deadlines"),
  lateness(records .. ":due"),
  lateness(records .. ":deadlines"),
  ledger.call("HGETALL", records .. ":events"),
}
