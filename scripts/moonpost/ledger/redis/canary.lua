-- Keeps the order of a canary, which lapses unless its command renews it, and the requests to reload that end one.
-- ARGV: the action, the order, milliseconds that it lasts, and a request.
--   start    store the order, unless there is another     hold    renew it
--   promote  renew it, and store the request              drop    delete it; or any, if it is empty
--   request  delete it as `drop` does, and store the request
-- Returns: 1, or 0 if the order in Redis is not this one.
local ledger = ...
local action, order, canary, reload = ARGV[1], ARGV[2], ledger.prefix .. "canary", ledger.prefix .. "reload"

-- As in control.lua, this lets the script work in a full Redis.
ledger.call("UNLINK", ledger.prefix)
local stored = ledger.call("GET", canary)
if action == "promote" and ledger.call("GET", reload) == ARGV[4] then
  return 1 -- The reply to the first call was lost.
elseif not (order == "" or stored == order or (action == "start" and not stored)) then
  return 0
end
if action == "request" or action == "drop" then
  ledger.call("UNLINK", canary, canary .. ":until")
else
  ledger.call("SET", canary, order, "PX", ARGV[3])
  ledger.call("SET", canary .. ":until", ledger.due(ARGV[3]), "PX", ARGV[3])
end
if action == "request" or action == "promote" then
  ledger.call("SET", reload, ARGV[4])
end
return 1
