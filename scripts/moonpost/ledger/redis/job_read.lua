-- Reads one job, or all that are kept, and may ask it to stop.
-- ARGV: "read" or "stop", and an id unless all are meant.
-- Returns: for each, its report, the milliseconds since that came, and 1 if it is to stop.
local ledger = ...

local found = {}
for _, id in ipairs(ARGV[2] and { ARGV[2] } or ledger.call("ZRANGE", ledger.prefix .. "jobs", 0, -1)) do
  local job = ledger.prefix .. "job:" .. id
  local stored = ledger.call("HMGET", job, "report", "at")
  if stored[1] then
    if ARGV[1] == "stop" then
      ledger.call("UNLINK", ledger.prefix) -- After a deletion, a full Redis takes the write.
      ledger.call("HSET", job, "stop", 1)
    end
    found[#found + 1] = { stored[1], ledger.now - stored[2], ledger.call("HEXISTS", job, "stop") }
  end
end
return found
