-- The promises about keys: order from the send to the commit, each key's limits, and the last data of a burst.

local History = require "moonpost.simulation.history"
local text = require "moonpost.text"

local ORDER, LIMITS, LAST = "a key keeps its order", "a key keeps its limits", "a burst ends with its last data"
-- A start is counted in the ledger a few round trips before the handler begins, and each may be delayed.
local START_SLACK_SECONDS = 0.3
-- For how long after a stall a worker may still be connecting again.
local RECOVERY_SECONDS = 5

---@alias moonpost.simulation.Broken fun(case: moonpost.simulation.Case, promise: string, id: string?, format: string, ...: any)

---@generic T
---@param items T[]
---@param name_of fun(item: T): string?
---@return T[][] groups Each in the order of the items.
local function grouped(items, name_of)
  local groups, by_name = {}, {}
  for _, item in ipairs(items) do
    local name = name_of(item)
    if name then
      groups[#groups + 1] = not by_name[name] and {} or nil
      by_name[name] = by_name[name] or groups[#groups]
      table.insert(by_name[name], item)
    end
  end
  return groups
end

---@param story moonpost.simulation.Story
---@return string? name
local function line_of(story)
  return story.key and string.pack("s2", story.consumer) .. story.key
end

---@param case moonpost.simulation.Case
---@param name string
---@return moonpost.ConsumerSpec? spec Unless a deploy has changed what is promised.
local function steady_spec(case, name)
  local old, new = case.app.consumers[name], (case.next_app or case.app).consumers[name]
  local function terms(spec)
    local per_key = spec.per_key or {}
    local rate = per_key.rate or {}
    return ("%s %s %s %s %s"):format(spec.queue, spec.ordered, per_key.concurrency, rate.limit, rate.per)
  end
  return old and new and terms(old) == terms(new) and old or nil
end

---@param case moonpost.simulation.Case
---@param broken moonpost.simulation.Broken
local function check_commits(case, broken)
  local ordered, entered, seen = {}, {}, {}
  for name in pairs(case.app.consumers) do
    local spec = steady_spec(case, name)
    if spec and spec.ordered then
      ordered[spec.queue] = name
    end
  end
  for _, publish in ipairs(case.published) do
    local id = History.id_of(publish)
    for _, queue in ipairs(publish.queues or {}) do
      local story = id and ordered[queue] and case.history:story(ordered[queue], publish.routing_key, id)
      if story and not seen[story] then
        seen[story], entered[#entered + 1] = true, story
      end
    end
  end
  for _, stories in ipairs(grouped(entered, line_of)) do
    local skips, latest = case.app.consumers[stories[1].consumer].ordered ~= true, nil
    for _, story in ipairs(stories) do
      local moment = story.commits[1] and story.commits[1].moment or math.huge ---@type number?
      if story.discarded or (skips and (case.records[story] or story.replayed)) then
        moment = nil -- It has left its place, as it may.
      elseif latest and moment < latest.moment then
        local format = "%s committed before %s, which was ahead of it in the queue"
        broken(case, ORDER, nil, format, History.title(story), text.quote(latest.story.id))
      end
      latest = moment and { moment = moment, story = story } or latest
    end
  end
end

---@param case moonpost.simulation.Case
---@param send moonpost.simulation.Send
---@return integer? place Of its first publish that reached a queue.
local function place_of(case, send)
  local route = case.app.routes[send.route]
  for _, publish in ipairs(case.publishes[send.id] or {}) do
    if publish.queues[1] and publish.exchange == route.exchange and publish.routing_key == route.routing_key then
      for place, other in ipairs(case.published) do
        if other == publish then
          return place
        end
      end
    end
  end
end

---@param case moonpost.simulation.Case
---@return moonpost.simulation.Send[][] runs Staged sends whose order is promised: a commit's, or an ordered key's.
local function staged_runs(case)
  local commits = {}
  for _, story in ipairs(case.history.stories) do
    table.move(story.waits, 1, story.commits[2] and 0 or #story.waits, #commits + 1, commits)
    commits[#commits + 1] = story.commits[1]
  end
  table.sort(commits, function(a, b)
    return a.moment < b.moment
  end)
  local runs = grouped(commits, function(commit)
    local story = commit.call.story
    local spec, left = steady_spec(case, story.consumer), story.discarded or case.records[story]
    return spec and spec.ordered and not left and line_of(story) or tostring(commit.moment)
  end)
  for index, run in ipairs(runs) do
    runs[index] = {}
    for _, commit in ipairs(run) do
      table.move(commit.call.sends, 1, #commit.call.sends, #runs[index] + 1, runs[index])
    end
  end
  return runs
end

---A send that has failed for good lets its key go on, and is left out.
---@param case moonpost.simulation.Case
---@param broken moonpost.simulation.Broken
local function check_sends(case, broken)
  local places = {}
  local function key_of(send)
    places[send] = send.key and not case.records[send] and place_of(case, send) or nil
    return places[send] and send.key
  end
  local function expect(first, second)
    if places[first] > places[second] then
      local format = "message %s entered its queue before %s, which was sent before it with key %s"
      broken(case, ORDER, nil, format, text.quote(second.id), text.quote(first.id), text.quote(first.key))
    end
  end
  for _, sends in ipairs(grouped(case.history.sends, key_of)) do
    for _, first in ipairs(sends) do
      for _, second in ipairs(first.ended and not first.staged and sends or {}) do
        if first.ended < second.began then
          expect(first, second)
        end
      end
    end
  end
  for _, run in ipairs(staged_runs(case)) do
    for _, sends in ipairs(grouped(run, key_of)) do
      for index = 2, #sends do
        expect(sends[index - 1], sends[index])
      end
    end
  end
end

---A run whose worker may have stalled past its lease can overlap with others, and one whose worker died has no end.
---@param case moonpost.simulation.Case
---@param call moonpost.simulation.Call
---@return boolean
local function is_sound(case, call)
  for _, stall in ipairs(case.stalls) do
    if call.ended_at and stall.from <= call.ended_at and call.began_at <= stall.to + RECOVERY_SECONDS then
      return false
    end
  end
  return call.ended_at ~= nil
end

---@param case moonpost.simulation.Case
---@param broken moonpost.simulation.Broken
local function check_limits(case, broken)
  local function line(call)
    return steady_spec(case, call.story.consumer) and is_sound(case, call) and line_of(call.story) or nil
  end
  for _, calls in ipairs(grouped(case.history.calls, line)) do
    local story = calls[1].story
    local per_key, key = case.app.consumers[story.consumer].per_key or { concurrency = 1 }, text.quote(story.key)
    for index, call in ipairs(calls) do
      local running, oldest = 1, per_key.rate and calls[index - per_key.rate.limit]
      for earlier = 1, index - 1 do
        running = running + (calls[earlier].ended_at > call.began_at and 1 or 0)
      end
      if running > per_key.concurrency then
        broken(case, LIMITS, nil, "%s ran %d messages of key %s at once", story.consumer, running, key)
      elseif oldest and call.began_at - oldest.began_at < per_key.rate.per - START_SLACK_SECONDS then
        local format, seconds = "%s began %d messages of key %s within %.3fs", call.began_at - oldest.began_at
        broken(case, LIMITS, nil, format, story.consumer, per_key.rate.limit + 1, key, seconds)
      end
    end
  end
end

---@param case moonpost.simulation.Case
---@param broken moonpost.simulation.Broken
local function check_bursts(case, broken)
  local function burst_of(send)
    return send.burst and string.pack("s2", send.route) .. send.burst
  end
  for _, sends in ipairs(grouped(case.history.sends, burst_of)) do
    local newest = -math.huge -- The latest moment at which a send that went out can have taken its place.
    for _, send in ipairs(sends) do
      if place_of(case, send) or case.records[send] or send.cancelled then
        newest = math.max(newest, send.ended or math.huge)
      end
    end
    for _, send in ipairs(sends) do
      if send.accepted and newest < send.began then
        local format = "message %s on %s was accepted with debounce key %s, but neither it nor a later one went out"
        broken(case, LAST, nil, format, text.quote(send.id), send.route, text.quote(send.burst))
      end
    end
  end
end

---@param case moonpost.simulation.Case
---@param broken moonpost.simulation.Broken
return function(case, broken)
  for _, check in ipairs { check_commits, check_sends, check_limits, check_bursts } do
    check(case, broken)
  end
end
