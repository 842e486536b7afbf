-- Ends a run that has come to rest as an operator and time would, and then looks for what Redis still holds.

local list = require "moonpost.testing.list"
local text = require "moonpost.text"
local waiting = require "moonpost.simulation.waiting"

-- Longer than any of the ledger's own windows, such as those of receipts and timelines.
local OWN_WINDOWS_SECONDS = 30 * 86400
-- A sweep may look once to suspect a key and again to free it, and what it reports takes a further round.
local ROUNDS, SWEEP_SECONDS, RESTART_SECONDS = 8, 3, 10

-- The keys that all workers share, by the first word of their names. Their number does not grow with the messages.
local SHARED = {}
for word in ("meta totals workers reload paused timers limits topology workflows"):gmatch "%S+" do
  SHARED[word] = true
end

---@param run moonpost.simulation.Run
---@return string? name The first key of the ledger that is about single messages.
local function leaked(run)
  local keys = run.redis:call("KEYS", ("{%s:*"):format(run.app.name))
  table.sort(keys)
  for _, key in ipairs(keys) do
    local word = key:match "^{[^}]*:%d+}:(%a+)"
    if word and not (SHARED[word] or key:find "}:lines$") then
      return key
    end
  end
end

---A dropped canary can leave workers on two releases. While those read different queues, nothing is taken for lost.
---@param run moonpost.simulation.Run
local function end_mixed_releases(run)
  local members, mixed = list.copy(run.fleet.members), false
  for _, member in ipairs(members) do
    mixed = mixed or member.worker.generation.release ~= members[1].worker.generation.release
  end
  for _, member in ipairs(mixed and members or {}) do
    member.machine:kill()
    run.fleet:start(member.place)
  end
  if mixed then
    run.world:advance(RESTART_SECONDS)
  end
end

---@param run moonpost.simulation.Run
---@return string? complaint
return function(run)
  local window, key = math.max(OWN_WINDOWS_SECONDS, 2 * run.app.keep_recovered), nil
  for _, consumer in pairs(run.app.consumers) do
    window = math.max(window, 2 * consumer.dedupe)
    for _, await in pairs(consumer.awaits or {}) do
      window = math.max(window, 2 * await.keep)
    end
  end
  end_mixed_releases(run)
  for _ = 1, ROUNDS do
    for _, failure in ipairs(run:failures()) do
      if failure.status == "failed" then
        run.reader.failures:discard(failure)
      end
    end
    for _, waiter in ipairs(waiting.list(run)) do
      waiting.interrupt(run.fleet.members[1].worker, waiter, "cancelled")
    end
    run.world:advance(window)
    key = leaked(run)
    if not key then
      return nil
    end
    run.world:advance(SWEEP_SECONDS)
  end
  return ("Redis still holds %s after each failure was discarded and each window had passed"):format(text.quote(key))
end
