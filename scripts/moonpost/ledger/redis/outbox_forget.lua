-- Deletes outbox records whose messages the broker has confirmed.
-- ARGV: tokens, of single messages or of bundles.
local ledger = ...

ledger.loosen(1, 1)
local singles = {}
for _, token in ipairs(ARGV) do
  if not ledger.members(token) then
    singles[#singles + 1] = token
  elseif not ledger.drop_bundle(token) then
    ledger.delete(ledger.member_tokens(token))
  end
end
ledger.delete(singles)
return 1
