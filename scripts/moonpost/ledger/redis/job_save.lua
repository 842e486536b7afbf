-- Stores how far a job has come, for a day, and forgets the jobs that have been quiet for longest.
-- ARGV: its id, its report, how many jobs to keep.
-- Returns: 1 if an operator has asked it to stop.
local ledger = ...
local jobs, job, day = ledger.prefix .. "jobs", ledger.prefix .. "job:" .. ARGV[1], 86400000

-- A full Redis refuses only a script's first write, and never a deletion. A discard is how an operator makes room.
ledger.call("UNLINK", ledger.prefix)
ledger.call("HSET", job, "report", ARGV[2], "at", ledger.whole(ledger.now))
ledger.call("ZADD", jobs, ledger.whole(ledger.now), ARGV[1])
ledger.call("PEXPIRE", job, day)
ledger.call("PEXPIRE", jobs, day)
for _, old in ipairs(ledger.call("ZRANGE", jobs, 0, -1 - ARGV[3])) do
  ledger.call("ZREM", jobs, old)
  ledger.call("UNLINK", ledger.prefix .. "job:" .. old)
end
return ledger.call("HEXISTS", job, "stop")
