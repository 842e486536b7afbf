-- Reads one stretch of the outbox, for records that may have an id.
-- ARGV: cursor, id. Returns: the next cursor, then for each: token, the record up to its body, due, 1 if delayed.
local ledger = ...
local prefix = ledger.prefix

---@param record string
---@return integer length Of what message/envelope.lua puts before the body: 8 bytes, then five strings with their lengths.
local function head_length(record)
  local length = 8
  for _, width in ipairs { 1, 1, 1, 4, 4 } do
    length = math.min(#record, length + width + ledger.number(record, length + 1, width))
  end
  return length
end

-- A stretch has about 200 messages, however many of them share a field.
local stretch = math.ceil(200 * (ledger.call("HLEN", prefix .. "outbox") + 1) / (ledger.outbox_size() + 1))
local page = ledger.call("HSCAN", prefix .. "outbox", ARGV[1], "COUNT", stretch)
local reply, fields = { page[1] }, page[2]
for at = 1, #fields, 2 do
  local token, stored = fields[at], fields[at + 1]
  if string.find(stored, ARGV[2], 1, true) then
    local tokens, records = { token }, { stored }
    if ledger.members(token) then
      tokens, records = ledger.open_bundle(token, stored)
    end
    for index, record in ipairs(records) do
      local head, last = string.sub(record, 1, head_length(record)), #reply
      if string.find(head, ARGV[2], 1, true) then
        reply[last + 1], reply[last + 2] = tokens[index], head
        reply[last + 3] = ledger.call("ZSCORE", prefix .. "outbox:due", token) or "0"
        reply[last + 4] = ledger.call("ZSCORE", prefix .. "outbox:delayed", token) and 1 or 0
      end
    end
  end
end
return reply
