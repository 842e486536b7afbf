-- Stores failure notices, one record per message and consumer or route.
-- ARGV: for each: key, cause, id, consumer, route, routing key, stage, round, error, uncertain step,
--       expected receipts, the notice itself.
-- Returns: for each, the status that it stored, or "ignored".
local ledger = ...
local prefix = ledger.prefix
local FIELDS = { "consumer", "route", "routing_key", "stage", "round", "error", "uncertain", "expect", "notice" }

local reply = {}
for at = 1, #ARGV, 3 + #FIELDS do
  local key, consumer, stage, round = ARGV[at], ARGV[at + 3], ARGV[at + 6], tonumber(ARGV[at + 7])
  local digest = string.sub(key, -14)
  local old = redis.call("HMGET", prefix .. "failure:" .. key, "status", "round")
  local settled = (stage == "consume" and ledger.done(consumer, { digest })[1])
    or (stage == "check" and ledger.receipted(digest, ARGV[at + 10]))

  -- A `success` record whose message is not done is from an earlier life of the same id, and gives way.
  local status = "ignored"
  if settled then
    status = old[1] and "ignored" or "success"
    ledger.resolve(key)
  elseif not old[1] or old[1] == "success" or round > tonumber(old[2]) then
    status = "failed"
  elseif round == tonumber(old[2]) and old[1] == "replaying" then
    status = "failed"
  end

  if status ~= "ignored" then
    local fields = {}
    for index, name in ipairs(FIELDS) do
      fields[2 * index - 1], fields[2 * index] = name, ARGV[at + 2 + index]
    end
    ledger.store(key, status, ARGV[at + 1], ARGV[at + 2], unpack(fields))
  end
  if status == "failed" and stage == "consume" then
    -- A state with a history is what makes a later commit look for this record.
    local state = ledger.state(redis.call("HGET", prefix .. "claims:" .. consumer, digest))
    if not state.history then
      ledger.save_state(consumer, digest, state)
    end
  end
  reply[#reply + 1] = status
end
return reply
