-- Waits for a condition, which is how a spec waits for anything.

local task = require "moonpost.async.task"

local DEADLINE_SECONDS = 30

-- Calls `condition` until it returns a true value, and returns that. A raise counts as "not yet", and the last one is
-- the failure; so a function that only makes assertions may return nothing, whereas a nil or false means "not yet".
return function(condition, what, seconds)
  local now = task.waitable().loop.now
  local deadline, pause = now() + (seconds or DEADLINE_SECONDS), 0.005
  while true do
    local outcome = table.pack(pcall(condition))
    if outcome[1] and (outcome[2] or outcome.n == 1) then
      return table.unpack(outcome, 2, outcome.n)
    elseif now() > deadline then
      local last = outcome[1] and "" or "; the last try said: " .. tostring(outcome[2])
      error(("waited %gs in vain for %s%s"):format(seconds or DEADLINE_SECONDS, what or "a condition", last), 2)
    end
    task.sleep(pause)
    pause = math.min(pause * 1.5, 0.1)
  end
end
