-- How the ledger's scripts reach Redis. A call costs several times what a further argument does, so the writes of many
-- messages to one key are gathered into one command. That is sent before any other use of the key, or at the script's end.

local call = redis.call
-- Redis's Lua can spread about 8,000 values into one call.
local MOST_WORDS = 4000

local ledger = {}

-- By key: a command's words, with their `size` and an HSET's `values` by field; and the fields that are added to, with
-- their `sums`. `keys` has the keys of both, in order.
local writes, additions, keys = {}, {}, {}

---@param key string
---@param fields table
local function send_additions(key, fields)
  local counts, words = call("HMGET", key, unpack(fields)), {}
  for index, field in ipairs(fields) do
    local count = (counts[index] or 0) + fields.sums[field]
    if count ~= 0 or not fields.sparse then
      words[#words + 1], words[#words + 2] = field, string.format("%d", count)
    else
      call("HDEL", key, field)
    end
  end
  ledger.set_fields(key, words)
end

---@param key string
local function send(key)
  local words, fields = writes[key], additions[key]
  writes[key], additions[key] = nil, nil
  if words and words.size > 2 then
    call(unpack(words, 1, words.size))
  end
  if fields then
    send_additions(key, fields)
  end
end

---Runs a command at once. Only its first key may have gathered writes.
---@param command string
---@param key string
---@param ... any
---@return any reply
function ledger.call(command, key, ...)
  if writes[key] or additions[key] then
    send(key)
  end
  return call(command, key, ...)
end

---Redis keeps a small hash as a list, and scans it for each field. A long field makes it a table until it is empty.
---@param key string
---@param words any[] Fields and their values.
function ledger.set_fields(key, words)
  if #words > 16 then
    local filler = string.rep(" ", 256) -- Longer than any message's key.
    ledger.call("HSET", key, filler, "", unpack(words))
    call("HDEL", key, filler)
  elseif words[1] then
    ledger.call("HSET", key, unpack(words))
  end
end

---Writes to a key, perhaps later. The first write is sent at once, since that is the one which a full Redis refuses.
---@param command "HSET"|"ZADD"|"ZREM"
---@param key string
---@param first string
---@param second? string
function ledger.write(command, key, first, second)
  local words = writes[key]
  if words and words[1] == command and words.size < MOST_WORDS then
    local size = words.size
    words[size + 1], words[size + 2], words.size = first, second, size + (second and 2 or 1)
    if command == "HSET" then
      words.values[first] = second
    end
  else
    ledger.call(command, key, unpack { first, second })
    writes[key], keys[#keys + 1] = { command, key, size = 2, values = {} }, key
  end
end

---An HGET that leaves what is gathered where it is. Not for a field of `ledger.add`.
---@param key string
---@param field string
---@return string|false
function ledger.get(key, field)
  local words = writes[key]
  return words and words.values[field] or call("HGET", key, field)
end

---Adds to a count in a hash, later.
---@param key string
---@param field string
---@param amount number
---@param sparse? boolean This hash keeps no count of zero.
function ledger.add(key, field, amount, sparse)
  if not additions[key] then
    additions[key], keys[#keys + 1] = { sums = {}, sparse = sparse }, key
  end
  local fields = additions[key]
  if not fields.sums[field] then
    fields[#fields + 1] = field
  end
  fields.sums[field] = (fields.sums[field] or 0) + amount
end

---Sends all that is gathered.
---@param reply? any
---@return any reply
function ledger.flush(reply)
  for _, key in ipairs(keys) do
    send(key)
  end
  keys = {}
  return reply
end

return ledger
