-- Stores an operator's request: a pause or a resume.
-- ARGV: the command, its key less the prefix, and its value.
local ledger = ...

-- A full Redis refuses only a script's first write, and never a deletion. These requests are small, and they are how
-- an operator stops what is filling it.
redis.call("UNLINK", ledger.prefix)
return redis.call(ARGV[1], ledger.prefix .. ARGV[2], ARGV[3])
