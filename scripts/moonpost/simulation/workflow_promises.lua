-- The promises about workflows: one commit for each stretch, one answer for each wait, no missed event, and whole undos.

local History = require "moonpost.simulation.history"
local list = require "moonpost.testing.list"
local text = require "moonpost.text"

local ONCE, DECIDED, TIMELY = "one commit", "a wait is answered once", "a wait is not cut short"
local EVENTS, UNDONE = "no event is missed", "every step is undone, last first"
-- Redis counts whole milliseconds.
local SLACK_SECONDS = 0.002

---@param story moonpost.simulation.Story
---@param wait moonpost.simulation.Wait
---@return string
local function title(story, wait)
  return ("wait %s of %s"):format(text.quote(wait.name), History.title(story))
end

---@param case moonpost.simulation.Case
---@param story moonpost.simulation.Story
---@param broken moonpost.simulation.Broken
local function check_stretches(case, story, broken)
  local commits, last = { table.unpack(story.waits) }, nil
  commits[#commits + 1] = story.commits[1]
  table.sort(commits, function(a, b)
    return a.moment < b.moment
  end)
  for _, commit in ipairs(commits) do
    local call = commit.call
    local passed = last and list.filter(call.passed, function(wait)
      return wait.name == last.name
    end)[1]
    if last and not (passed or call.ending) then
      broken(case, ONCE, story.id, "a run committed again what came before %s", title(story, last))
    end
    last = call.parks and call.wait or nil
  end
end

---@param case moonpost.simulation.Case
---@param story moonpost.simulation.Story
---@param broken moonpost.simulation.Broken
---@return table<string, moonpost.simulation.Wait> answered By name.
local function check_answers(case, story, broken)
  local answered = {}
  for _, call in ipairs(story.calls) do
    for _, wait in ipairs(call.passed) do
      local first = answered[wait.name] or wait
      answered[wait.name] = first
      -- A run that outlives its message's last commit finds a gather's outcomes deleted, and cannot commit.
      local late = story.commits[1] and story.commits[1].at <= wait.returned_at and story.commits[1].call ~= call
      if first.answer ~= wait.answer and not late then
        broken(case, DECIDED, story.id, "%s returned %s, and then %s", title(story, wait), first.answer, wait.answer)
      end
    end
  end
  return answered
end

---@param case moonpost.simulation.Case
---@param story moonpost.simulation.Story
---@param commit moonpost.simulation.Commit That of a wait for an event.
---@param had table<string, true> The events that its earlier waits have returned.
---@return moonpost.simulation.Event? event One that was queued before the timeout, and still kept when the wait ended.
local function due_event(case, story, commit, had, ended_at)
  local wait = commit.call.wait --[[@as moonpost.simulation.Wait]]
  local awaits, deadline = case.app.consumers[story.consumer].awaits or {}, commit.at + (wait.seconds or math.huge)
  for _, event in ipairs(case.history.events) do
    local queued_at, await = event.story.queued_at, awaits[event.name]
    local wanted = event.story.consumer == story.consumer .. ".events"
      and event.key == wait.key
      and list.find(wait.events or {}, event.name)
      and not (had[event.key .. event.name .. " " .. event.story.id] or case.records[event.story])
    if
      wanted
      and await
      and queued_at
      and queued_at < deadline - SLACK_SECONDS
      and queued_at + await.keep > ended_at
    then
      return event
    end
  end
end

---@param case moonpost.simulation.Case
---@param story moonpost.simulation.Story
---@param answered table<string, moonpost.simulation.Wait>
---@param broken moonpost.simulation.Broken
local function check_endings(case, story, answered, broken)
  local had = {}
  for index, commit in ipairs(story.waits) do
    local begun = commit.call.wait --[[@as moonpost.simulation.Wait]]
    local wait, name = answered[begun.name], title(story, begun)
    local event, elapsed = wait and wait.event, wait and wait.answer == "nothing" and not story.interrupted
    local endless = story.waiting and index == #story.waits
    if event and had[event.key .. event.name .. " " .. event.story.id] then
      broken(case, DECIDED, story.id, "%s returned event %s, as an earlier wait had", name, text.quote(event.story.id))
    elseif event then
      had[event.key .. event.name .. " " .. event.story.id] = true
    elseif
      elapsed
      and not case.clock_stepped
      and wait.returned_at < commit.at + (begun.seconds or 0) - SLACK_SECONDS
    then
      broken(case, TIMELY, story.id, "%s ended after %.3fs", name, wait.returned_at - commit.at)
    elseif begun.kind == "wait" and (elapsed or endless) and not (case.clock_stepped and elapsed) then
      local missed = due_event(case, story, commit, had, wait and wait.returned_at or case.now)
      if missed then
        broken(case, EVENTS, story.id, "%s missed event %s, which came in time", name, text.quote(missed.story.id))
      end
    end
  end
end

---@param case moonpost.simulation.Case
---@param story moonpost.simulation.Story
---@param broken moonpost.simulation.Broken
local function check_undos(case, story, broken)
  local first, owed, commit = {}, {}, story.commits[1]
  for index, run in ipairs(story.steps) do
    first[run.name] = first[run.name] or not run.failed and index or nil
  end
  for _, call in ipairs(story.calls) do
    for place, name in ipairs(call.undoable) do
      local own, following = first["undo: " .. name], call.undoable[place + 1]
      owed[name] = owed[name] or call.began <= (commit and commit.call.began or 0)
      if own and following and call == (commit and commit.call) and own < (first["undo: " .. following] or 0) then
        broken(case, UNDONE, story.id, "%s undid step %s before %s", History.title(story), name, following)
      end
    end
  end
  for _, name in ipairs(commit and text.keys(owed) or {}) do
    local undone = commit.call.ending == "undone"
    if undone ~= (first["undo: " .. name] ~= nil) and owed[name] then
      local format = undone and "%s is undone, but its step %s is not" or "%s is not undone, but its step %s is"
      broken(case, UNDONE, story.id, format, History.title(story), text.quote(name))
    end
  end
end

---@param case moonpost.simulation.Case
---@param broken moonpost.simulation.Broken
return function(case, broken)
  for _, story in ipairs(case.history.stories) do
    local last, commit = story.waits[#story.waits], story.commits[1]
    -- A message that comes again after its dedupe window, or after a discard, is a new one.
    local reborn = commit and last and last.moment > commit.moment
    if reborn and last.time - commit.time < case.app.consumers[story.consumer].dedupe then
      broken(case, ONCE, story.id, "%s began a wait after it was done", History.title(story))
    elseif not (reborn or story.commits[2] or story.forgotten) then
      check_stretches(case, story, broken)
      check_endings(case, story, check_answers(case, story, broken), broken)
      check_undos(case, story, broken)
    end
  end
end
