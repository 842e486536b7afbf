-- Adds to a history what workflows do: the waits that a handler begins and passes, its undos, and the events that Redis keeps.

local History = require "moonpost.simulation.history"
local Workflow = require "moonpost.message.workflow"
local duration = require "moonpost.duration"
local native = require "moonpost.native"
local outgoing = require "moonpost.message.outgoing"

---One call of `msg:sleep`, `msg:wait` or `msg:gather`.
---@class moonpost.simulation.Wait
---@field kind "sleep"|"wait"|"gather"
---@field name string
---@field seconds? number Its span or its timeout.
---@field key? string The digest of its events' key.
---@field events? string[]
---@field answer? string What it returned, in words. Absent if it ended the run.
---@field event? moonpost.simulation.Event The one that it returned.
---@field returned_at? number By the world's clock.

---An event under one name and key.
---@class moonpost.simulation.Event
---@field story moonpost.simulation.Story
---@field name string
---@field key string Its digest.

local taps = {}

---@param call moonpost.simulation.Call
---@param wait moonpost.simulation.Wait
---@param history moonpost.simulation.History
---@param result any
local function note_answer(call, wait, history, result)
  wait.answer = "nothing"
  if wait.kind == "gather" then
    wait.answer = ("%d done and %d failed"):format(result.done, result.failed)
  elseif result then
    local story = history:story(call.story.consumer .. ".events", result.routing_key, result.id)
    wait.answer, wait.event = "event " .. result.id, { story = story, name = result.name, key = wait.key }
  end
  -- What the run has staged so far belongs to the commit of that wait.
  call.wait, call.writes, call.sends = nil, {}, {}
  table.insert(call.passed, wait)
end

---@param options any
---@return number? seconds
local function timeout_of(options)
  return type(options) == "table" and options.timeout and duration.parse(options.timeout) or nil
end

---@type table<string, fun(wait: moonpost.simulation.Wait, ...)>
local DESCRIBE = {
  sleep = function(wait, span)
    wait.seconds = type(span) ~= "table" and duration.parse(span) or nil
  end,
  wait = function(wait, options)
    local sound, key = pcall(outgoing.key, type(options) == "table" and options.key)
    if sound then
      wait.key, wait.seconds = native.digest(key), timeout_of(options)
      wait.events = type(options.event) == "table" and options.event or { options.event }
    end
  end,
  gather = function(wait, _, _, options)
    wait.seconds = timeout_of(options)
  end,
}

---@param history moonpost.simulation.History
---@param world moonpost.testing.World
---@param call moonpost.simulation.Call
---@param msg any
function taps.tap_waits(history, world, call, msg)
  for kind, describe in pairs(DESCRIBE) do
    local method = msg[kind]
    msg[kind] = function(_, name, ...)
      local wait = { kind = kind, name = name }
      describe(wait, ...)
      call.wait = wait
      local result = method(msg, name, ...)
      wait.returned_at = world.now
      note_answer(call, wait, history, result)
      return result
    end
  end
  local undo = msg.undo
  function msg.undo(_, reason)
    call.asked_undo = true
    return undo(msg, reason)
  end
end

---Notes the events that a `key` function has no use for.
---@param history moonpost.simulation.History
---@param name string
---@param spec moonpost.ConsumerSpec
function taps.tap_awaits(history, name, spec)
  for _, await in pairs(spec.awaits or {}) do
    local key_of = await.key
    await.key = key_of
      and function(event)
        local key, err = key_of(event)
        if key == nil and err == nil then
          local story = history:story(name .. ".events", event.routing_key, event.id or "")
          story.stored, story.body = true, event.body
        end
        return key, err
      end
  end
end

---@param history moonpost.simulation.History
---@param words string[] A command that a script has run.
function taps.note_event(history, words)
  local consumer = words[1] == "HSET" and words[2]:sub(1, -16):match "^{[^}]*:%d+}:events:(.+)$"
  local event = consumer and Workflow.read_event(words[6])
  if event then
    local story = history:story(consumer .. ".events", event.routing_key, event.id)
    story.stored, story.body = true, event.body
    table.insert(history.events, { story = story, name = event.name, key = words[2]:sub(-14) })
  end
end

---Notes how a run has ended, if it is about to commit without its handler having returned.
---@param call moonpost.simulation.Call
---@param attempt moonpost.Attempt
function taps.note_ending(call, attempt)
  local last, passed = History.last_wait(call.story), call.passed[#call.passed]
  call.ending = attempt.ending and attempt.ending.kind
  call.parks = not call.ending
  -- An undo commits only what has led up to the handler's own call of it.
  if call.ending and not (call.asked_undo and (last and last.name) == (passed and passed.name)) then
    call.writes, call.sends = {}, {}
  end
end

return taps
