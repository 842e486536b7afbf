-- Reads one stretch of the outbox, for records that may have an id.
-- ARGV: cursor, id. Returns: the next cursor, then for each: token, the record up to its body, due, 1 if delayed.
local ledger = ...
local prefix = ledger.prefix

---@param record string
---@return integer length Of what wire.lua puts before the body: 8 bytes, then five strings with their lengths.
local function head_length(record)
  local length = 8
  for _, width in ipairs { 1, 1, 1, 4, 4 } do
    local size = 0
    for at = length + 1, length + width do
      size = size * 256 + (string.byte(record, at) or 0)
    end
    length = math.min(#record, length + width + size)
  end
  return length
end

local page = redis.call("HSCAN", prefix .. "outbox", ARGV[1], "COUNT", 200)
local reply, fields = { page[1] }, page[2]
for at = 1, #fields, 2 do
  local token, record = fields[at], fields[at + 1]
  local head = string.find(record, ARGV[2], 1, true) and string.sub(record, 1, head_length(record))
  if head and string.find(head, ARGV[2], 1, true) then
    local last = #reply
    reply[last + 1], reply[last + 2] = token, head
    reply[last + 3] = redis.call("ZSCORE", prefix .. "outbox:due", token) or "0"
    reply[last + 4] = redis.call("ZSCORE", prefix .. "outbox:delayed", token) and 1 or 0
  end
end
return reply
