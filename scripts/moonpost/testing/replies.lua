-- The replies of an HTTP or mail stub: checked when given, used in turn, and delivered on the virtual clock.

local duration = require "moonpost.duration"
local effect = require "moonpost.clients.effect"
local errors = require "moonpost.errors"
local text = require "moonpost.text"

local replies = {}

---What each value of a reply's `fail` gives as its reason.
replies.FAILURES = { refuse = "the connection was refused", reset = "the connection was reset", stall = "it stalled" }

---@param reply any
---@param types table<string, string>
function replies.check(reply, types)
  effect.check("a stub's reply", reply, types)
  local _, reason = duration.parse(reply.delay or "0s")
  if reason then
    errors.raise("invalid", "a stub's delay: %s", reason)
  elseif reply.fail and not replies.FAILURES[reply.fail] then
    errors.raise("invalid", "a stub cannot fail with %q (%s)", reply.fail, text.suggest(reply.fail, replies.FAILURES))
  end
end

---@generic T
---@param list T[]
---@return T reply The last one stays.
function replies.take(list)
  return list[2] and table.remove(list, 1) or list[1]
end

---Calls back after the reply's delay, unless it stalls.
---@param world moonpost.testing.World
---@param reply table
---@param callback fun()
---@return fun() cancel
function replies.deliver(world, reply, callback)
  local timer = reply.fail ~= "stall" and world:after(duration.parse(reply.delay) or 0, callback)
  return function()
    if timer then
      timer:cancel()
    end
  end
end

return replies
