-- Looks for a consumer that had a new message and a free slot, and yet began nothing for long, with no fault to blame.

local History = require "moonpost.simulation.history"

---@alias moonpost.simulation.Span { from: number, to: number }

---@param calls moonpost.simulation.Call[] One consumer's, in the order in which they began.
---@param slots integer
---@param spans moonpost.simulation.Span[] Gains the start of each call, and the times at which all slots were taken.
local function add_work(calls, slots, spans)
  for index, call in ipairs(calls) do
    local ends = {}
    for earlier = 1, index do
      local to = calls[earlier].ended_at
      ends[#ends + 1] = to and to > call.began_at and to or nil
    end
    table.sort(ends)
    spans[#spans + 1] = { from = call.began_at, to = ends[#ends - slots + 1] or call.began_at }
  end
end

---@param spans moonpost.simulation.Span[] Sorted by their start.
---@param from number
---@param to number
---@return number seconds The longest stretch between the two times that no span covers.
local function longest_gap(spans, from, to)
  local longest = 0
  for _, span in ipairs(spans) do
    longest, from = math.max(longest, math.min(span.from, to) - from), math.max(from, span.to)
  end
  return longest
end

---A consumer with a rate limit, a breaker, keys or batches is meant to leave messages waiting, and is left out.
---@param app moonpost.AppSpec
---@param history moonpost.simulation.History
---@param faults moonpost.simulation.Span[]
---@param patience number
---@return moonpost.simulation.Violation[]
return function(app, history, faults, patience)
  local calls, excuses, violations = {}, {}, {}
  for name in pairs(app.consumers) do
    calls[name], excuses[name] = {}, table.move(faults, 1, #faults, 1, {})
  end
  for _, call in ipairs(history.calls) do
    table.insert(calls[call.story.consumer], call)
  end
  for name, spans in pairs(excuses) do
    add_work(calls[name], app.consumers[name].concurrency, spans)
    table.sort(spans, function(a, b)
      return a.from < b.from
    end)
  end
  for _, story in ipairs(history.stories) do
    local spec, first = app.consumers[story.consumer], story.calls[1]
    local judged = first and story.queued_at and not (spec.rate or spec.breaker or spec.keyed or spec.batch)
    local seconds = judged and longest_gap(excuses[story.consumer], story.queued_at, first.began_at) or 0
    if seconds > patience then
      local format = "%s waited for %.3fs in which its consumer had a free slot and began nothing"
      local message = format:format(History.title(story), seconds)
      violations[#violations + 1] = { promise = "no consumer starves", id = story.id, message = message }
    end
  end
  return violations
end
