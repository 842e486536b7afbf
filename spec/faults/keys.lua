-- Ends the work of workload/keyed.lua, and holds it to the promises about keys. It reads none of Moonpost's counters.

local support = require "spec.support"

local KEYS, BURST, CONCURRENCY, RATE = 4, 5, 2, 50
local SETTLE_SECONDS, STILL_SECONDS = 120, 60
-- With more runs than this for each message, a line is going in circles.
local MOST_RUNS, ENTRY_BYTES = 2, string.packsize "dd"
-- A run that took longer had a worker that was frozen or starved, and may have lost its lease.
local SOUND_SECONDS = 1

-- The most runs at once, and the most starts within a second.
local function peaks(load)
  local runs, at_once, in_a_second, oldest = {}, 0, 0, 1
  load:read("exports", "dd", function(began, ended)
    runs[#runs + 1] = ended - began < SOUND_SECONDS and { began = began, ended = ended } or nil
  end)
  table.sort(runs, function(a, b)
    return a.began < b.began
  end)
  for index, run in ipairs(runs) do
    while runs[oldest].began <= run.began - 1 do
      oldest = oldest + 1
    end
    local running = 1
    for earlier = oldest, index - 1 do
      running = running + (runs[earlier].ended > run.began and 1 or 0)
    end
    at_once, in_a_second = math.max(at_once, running), math.max(in_a_second, index - oldest + 1)
  end
  return at_once, in_a_second
end

-- What is wrong, or still missing.
local function complaints(call, name, counts)
  local found = {}
  for key, count in ipairs(counts) do
    local history = call("LRANGE", ("%s:history:%d"):format(name, key), 0, -1)
    for place = 1, math.max(count, #history) do
      if history[place] ~= tostring(place) then
        found[#found + 1] = ("commit %d of key %d is %s"):format(place, key, history[place] or "missing")
        break
      end
    end
    for last = BURST, count, BURST do
      local ended = call("SISMEMBER", name .. ":edits", key .. " " .. last) == 1
      found[#found + 1] = not ended and ("a burst of key %d did not end with %d"):format(key, last) or nil
    end
  end
  for _, left in ipairs(call("KEYS", ("{%s:*}:lines:*"):format(name))) do
    found[#found + 1] = not left:find ":starts:" and left .. " is left behind" or nil
  end
  return found
end

-- Returns the list of broken promises, with the figures `sent`, `bursts`, `at_once` and `in_a_second`.
return function(load)
  local counts, ended, tally = {}, 0, nil
  load.app:write("last", "yes")
  support.eventually(function()
    load:read("ended", "I4", function()
      ended = ended + 1
    end)
    return ended == KEYS
  end, "the last sends with keys", SETTLE_SECONDS)
  load:read("counts", "I4I4", function(key, count)
    counts[key] = count
  end)
  local call, sent = support.redis(load.redis()), 0
  for _, count in ipairs(counts) do
    sent = sent + count
  end
  -- The limits can leave a long backlog, so only a line that has stopped moving counts as left behind.
  repeat
    local exported = #load.app:read "exports"
    local settled = pcall(support.eventually, function()
      tally = complaints(call, load.app.name, counts)
      return not tally[1]
    end, "the lines to empty", STILL_SECONDS)
  until settled or #load.app:read "exports" == exported or exported > MOST_RUNS * ENTRY_BYTES * sent

  tally.sent = sent
  tally.bursts, tally.at_once, tally.in_a_second = tally.sent // BURST, peaks(load)
  -- Those that are counted, and have yet to begin, can join the starts of a later second.
  if tally.at_once > CONCURRENCY or tally.in_a_second > RATE + CONCURRENCY then
    tally[#tally + 1] = ("a key ran %d at once, and began %d in a second"):format(tally.at_once, tally.in_a_second)
  end
  return tally
end
