-- Looks through one stretch of an index of failure records, newest first, for a text.
-- ARGV: the index's key, highest score, lowest score, the length of a stretch, the text in lower case;
--       then, for each of its letters beyond ASCII, another case of it and the letter.
-- Returns: key and score of each match, how many it looked at, and the score that it came to (false at the end).
local ledger = ...
local stretch = ledger.call("ZREVRANGEBYSCORE", ARGV[1], ARGV[2], ARGV[3], "WITHSCORES", "LIMIT", 0, ARGV[4])

local letters = {}
for at = 6, #ARGV, 2 do
  letters[ARGV[at]] = ARGV[at + 1]
end

local function fold_letters(value)
  return (string.gsub(string.lower(value), "[\194-\244][\128-\191]*", letters))
end
local fold, find, words = ARGV[6] and fold_letters or string.lower, string.find, ARGV[5]

local matches = {}
for at = 1, #stretch, 2 do
  local record = ledger.prefix .. "failure:" .. stretch[at]
  local values = ledger.call("HMGET", record, "id", "consumer", "route", "routing_key", "error")
  if values[1] and find(fold(table.concat(values, "\n")), words, 1, true) then
    local last = #matches
    matches[last + 1], matches[last + 2] = stretch[at], stretch[at + 1]
  end
end
return { matches, #stretch / 2, #stretch == 2 * ARGV[4] and stretch[#stretch] }
