-- Stores receipts. One that completes a failed check turns its record to `success`.
-- ARGV: milliseconds to keep them, then digest and consumer for each.
local ledger = ...

for at = 2, #ARGV, 2 do
  local digest = ARGV[at]
  ledger.call("SADD", ledger.prefix .. "receipts:" .. digest, ARGV[at + 1])
  ledger.call("PEXPIRE", ledger.prefix .. "receipts:" .. digest, ARGV[1])
  local expect = ledger.call("HGET", ledger.prefix .. "failure:@check:" .. digest, "expect")
  if expect and ledger.receipted(digest, expect) then
    ledger.resolve("@check:" .. digest)
  end
end
return 1
