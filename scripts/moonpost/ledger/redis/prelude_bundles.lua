-- What the outbox's scripts know of bundles, which ledger/bundle.lua describes. It is added to the prelude.
--
-- A bundle's record is its messages' records end to end, and then their sizes in four bytes each.

local ledger = ...
local call, outbox, totals = ledger.call, ledger.prefix .. "outbox", ledger.prefix .. "totals"

---@param bytes string
---@param first integer
---@param width integer
---@return integer
function ledger.number(bytes, first, width)
  local number = 0
  for at = first, first + width - 1 do
    number = number * 256 + (string.byte(bytes, at) or 0)
  end
  return number
end

---@param token string
---@return integer? count How many messages it stands for, if it is a bundle's.
function ledger.members(token)
  return #token == 14 and math.max(1, math.min(ledger.number(token, 13, 2), 1000)) or nil
end

---@param token string A bundle's.
---@return string[]
function ledger.member_tokens(token)
  local tokens = {}
  for place = 1, ledger.members(token) do
    tokens[place] = token .. string.char(math.floor(place / 256), place % 256)
  end
  return tokens
end

---The last record takes what is left, so all of a damaged bundle but its sizes reaches the failed store.
---@param token string
---@param bundle string
---@return string[] tokens
---@return string[] records
function ledger.open_bundle(token, bundle)
  local tokens, records, at = ledger.member_tokens(token), {}, 1
  local sizes = #bundle >= 4 * #tokens and #bundle - 4 * #tokens or #bundle
  for place = 1, #tokens do
    local last = math.min(place < #tokens and at + ledger.number(bundle, sizes + 4 * place - 3, 4) - 1 or sizes, sizes)
    records[place], at = string.sub(bundle, at, last), last + 1
  end
  return tokens, records
end

---@return integer count Of messages. `bundled` counts those that have no field of their own.
function ledger.outbox_size()
  return call("HLEN", outbox) + (call("HGET", totals, "bundled") or 0)
end

---@param index string
---@return integer count Of the retries in it that are not yet due.
function ledger.parked(index)
  return call("ZCOUNT", ledger.prefix .. index, "(" .. ledger.whole(ledger.now), "+inf")
end

---@param tokens string[]
---@return integer deleted
function ledger.delete(tokens)
  if not tokens[1] then
    return 0
  end
  call("ZREM", outbox .. ":due", unpack(tokens))
  return call("HDEL", outbox, unpack(tokens))
end

---@param token string
---@return boolean dropped
function ledger.drop_bundle(token)
  local dropped = ledger.delete { token } == 1
  if dropped then
    call("HINCRBY", totals, "bundled", 1 - ledger.members(token))
  end
  return dropped
end

---Turns a bundle, if it is still there, into single records that are due when it was.
---@param token string
---@return string[] tokens
function ledger.split(token)
  local bundle = call("HGET", outbox, token)
  if not bundle then
    return {}
  end
  local due = call("ZSCORE", outbox .. ":due", token) or "0"
  -- The deletion comes first because a full Redis allows it, and then the writes.
  ledger.drop_bundle(token)
  local tokens, records = ledger.open_bundle(token, bundle)
  local fields, dues = {}, {}
  for place = 1, #tokens do
    fields[2 * place - 1], fields[2 * place] = tokens[place], records[place]
    dues[2 * place - 1], dues[2 * place] = due, tokens[place]
  end
  call("HSET", outbox, unpack(fields))
  call("ZADD", outbox .. ":due", unpack(dues))
  return tokens
end

---Splits the bundles that hold the messages whose tokens are in ARGV.
---@param first integer
---@param step integer
function ledger.loosen(first, step)
  local seen = {}
  for at = first, #ARGV, step do
    local token = string.sub(ARGV[at], 1, 14)
    if #ARGV[at] == 16 and not seen[token] then
      seen[token] = true
      ledger.split(token)
    end
  end
end

return ledger
