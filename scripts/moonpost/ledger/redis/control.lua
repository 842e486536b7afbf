-- Stores an operator's request: a pause or a resume.
-- ARGV: the command, its key less the prefix, and its value.
local ledger = ...

-- A full Redis refuses only a script's first write, and never a deletion. These requests are small, and they are how
-- an operator stops what is filling it.
ledger.call("UNLINK", ledger.prefix)
return ledger.call(ARGV[1], ledger.prefix .. ARGV[2], ARGV[3])
