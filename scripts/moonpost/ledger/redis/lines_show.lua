-- Reads the size of an owner's lines, and some of them. ledger/lines.lua describes the keys.
-- ARGV: owner, how many of the longest lines and of the held ones, and optionally one key in place of those.
-- Returns: how many messages are parked, their bytes, how many keys have a line, how many are held, the first 8 bytes
--          of the records that are likely the oldest, then for each line: key, length, the token that holds it or "".
local ledger = ...
local call, base, most = ledger.call, ledger.prefix .. "lines:" .. ARGV[1] .. ":", tonumber(ARGV[2])

local keys = ARGV[3] and { ARGV[3] } or call("ZREVRANGE", base .. "lengths", 0, most - 1)
local starts = {}
local function note_start(token)
  starts[#starts + 1] = token and string.sub(call("HGET", base .. "records", token) or "", 1, 8) or nil
end
note_start(call("ZRANGE", base .. "due", 0, 0)[1])
for _, key in ipairs { keys[1] or "", call("ZRANGE", base .. "turns", 0, 0)[1] } do
  note_start(call("LINDEX", base .. "line:" .. key, 0))
end

local held = ARGV[3] and {} or call("HSCAN", base .. "held", 0, "COUNT", most)[2]
for at = 1, math.min(#held, 2 * most), 2 do
  keys[#keys + 1] = held[at]
end
local lines, seen = {}, {}
for _, key in ipairs(keys) do
  local length = not seen[key] and tonumber(call("ZSCORE", base .. "lengths", key))
  if length then
    lines[#lines + 1], seen[key] = { key, length, call("HGET", base .. "held", key) or "" }, true
  end
end
return {
  call("HLEN", base .. "records"),
  tonumber(call("HGET", ledger.prefix .. "totals", "line bytes " .. ARGV[1])) or 0,
  call("ZCARD", base .. "lengths"),
  call("HLEN", base .. "held"),
  starts,
  lines,
}
