-- Looks through one stretch of an index of failure records, newest first, for a text.
-- ARGV: the index's key, highest score, lowest score, the length of a stretch, the text in lower case;
--       then, for each of its letters beyond ASCII, another case of it and the letter.
-- Returns: key and score of each match, how many it looked at, and the score that it came to (false at the end).
local ledger = ...
local stretch = redis.call("ZREVRANGEBYSCORE", ARGV[1], ARGV[2], ARGV[3], "WITHSCORES", "LIMIT", 0, ARGV[4])

local letters = {}
for at = 6, #ARGV, 2 do
  letters[ARGV[at]] = ARGV[at + 1]
end

local function fold(value)
  value = string.lower(value)
  return ARGV[6] and string.gsub(value, "[\194-\244][\128-\191]*", letters) or value
end

local matches = {}
for at = 1, #stretch, 2 do
  local record = ledger.prefix .. "failure:" .. stretch[at]
  for _, value in ipairs(redis.call("HMGET", record, "id", "consumer", "route", "routing_key", "error")) do
    if value and string.find(fold(value), ARGV[5], 1, true) then
      local last = #matches
      matches[last + 1], matches[last + 2] = stretch[at], stretch[at + 1]
      break
    end
  end
end
return { matches, #stretch / 2, #stretch == 2 * ARGV[4] and stretch[#stretch] }
