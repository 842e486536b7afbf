-- Sums what the workers have counted during a canary, and judges whether the new code fails more than the old.

local json = require("moonpost.native").json
local text = require "moonpost.text"

local LEAST_ATTEMPTS, CHANCE = 50, 0.001

---@class moonpost.ConsumerSides: moonpost.Sides
---@field name string

---@class moonpost.CanarySummary
---@field share number
---@field seconds number For how long it is to run.
---@field elapsed number
---@field workers integer Those that have loaded it.
---@field old moonpost.SideCounts|{ release: string } Of all consumers, as is the next.
---@field new moonpost.SideCounts|{ release: string }
---@field consumers moonpost.ConsumerSides[]

local verdict = {}

---@return moonpost.Sides
local function zeros()
  return { old = { attempts = 0, failures = 0, seconds = 0 }, new = { attempts = 0, failures = 0, seconds = 0 } }
end

---@param sum moonpost.Sides|moonpost.CanarySummary
---@param sides moonpost.Sides
local function add(sum, sides)
  for _, side in ipairs { "old", "new" } do
    for _, field in ipairs { "attempts", "failures", "seconds" } do
      sum[side][field] = sum[side][field] + sides[side][field]
    end
  end
end

---@param reports moonpost.WorkerReport[]
---@param token? string By default, whichever canary is running.
---@return moonpost.CanarySummary?
function verdict.summary(reports, token)
  local members, behind = {}, {}
  for _, report in ipairs(reports) do
    local part = report.canary
    token = token or (part and part.state == "running" and part.token or nil)
    if part and part.token == token and part.release then
      members[#members + 1], behind[#behind + 1] = report, report.release ~= part.release and report or nil
    end
  end
  if not members[1] then
    return nil
  end
  -- A worker that had the new files when it started has the same code on both sides, which would blur the comparison.
  local counted, summary, by_name = behind[1] and behind or members, zeros(), {} ---@type any, any, any
  local first = counted[1].canary
  summary.old.release, summary.new.release = counted[1].release, first.release
  summary.share, summary.seconds, summary.elapsed, summary.workers = first.share, first.seconds, math.huge, #members
  for _, report in ipairs(counted) do
    summary.elapsed = math.min(summary.elapsed, report.canary.elapsed)
    for _, name in ipairs(text.keys(report.canary.counts)) do
      by_name[name] = by_name[name] or zeros()
      add(by_name[name], report.canary.counts[name])
      add(summary, report.canary.counts[name])
    end
  end
  summary.consumers = json.array {}
  for index, name in ipairs(text.keys(by_name)) do
    summary.consumers[index], by_name[name].name = by_name[name], name
  end
  return summary
end

---Fisher's exact test, with one tail: if the failures fell on the attempts at random, how likely is it that at least so
---many would fall on the new code's?
---@param sides moonpost.Sides|moonpost.CanarySummary
---@return number
function verdict.chance(sides)
  local new, old = sides.new.attempts + 0.0, sides.old.attempts + 0.0
  local failures = sides.new.failures + sides.old.failures
  local least, most = math.max(0, failures - old), math.min(new, failures)
  local likeliest = math.max(least, math.min(most, (new + 1) * (failures + 1) // (new + old + 2)))
  -- Each count's probability relative to that of the likeliest, outwards in both directions until it is negligible.
  local total, tail = 1, likeliest >= sides.new.failures and 1 or 0
  for _, step in ipairs { 1, -1 } do
    local count, weight = likeliest, 1
    while weight > 1e-15 and count + step >= least and count + step <= most do
      local lower = math.min(count, count + step)
      local ratio = (new - lower) * (failures - lower) / ((lower + 1) * (old - failures + lower + 1))
      count, weight = count + step, weight * ratio ^ step
      total, tail = total + weight, tail + (count >= sides.new.failures and weight or 0)
    end
  end
  return tail / total
end

---Each consumer is judged by itself too, so that a busy one cannot hide a quiet one that is broken.
---@param summary moonpost.CanarySummary
---@return string? reason If the new code fails clearly more than the old.
function verdict.worse(summary)
  for index = 1, #summary.consumers + 1 do
    local sides = summary.consumers[index] or summary ---@type any
    if verdict.chance(sides) < CHANCE then
      local message = "the new code failed %d of %d attempts%s, and the old code %d of %d"
      local new, old, where = sides.new, sides.old, sides.name and " of " .. sides.name or ""
      return message:format(new.failures, new.attempts, where, old.failures, old.attempts)
    end
  end
end

---@param summary moonpost.CanarySummary
---@param least? integer
---@return string? reason If either side has too few attempts to judge by.
function verdict.too_few(summary, least)
  least = least or LEAST_ATTEMPTS
  for _, side in ipairs { "new", "old" } do
    if summary[side].attempts < least then
      local message = "too few messages to judge: the %s code had %d attempts, and needs %d (try a %s share, or longer)"
      return message:format(side, summary[side].attempts, least, side == "new" and "larger" or "smaller")
    end
  end
end

return verdict
