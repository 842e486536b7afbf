-- The health of our way to one server: logs each cause once, paces retries, and remembers when it last failed.

local Condition = require "moonpost.async.condition"

local FIRST_BACKOFF, LAST_BACKOFF, MOST_CAUSES = 0.05, 3, 8

---@class moonpost.Link
---@field name string
---@field trouble? moonpost.Error Why the server can't be used now.
---@field troubled_at number When a try last failed.
---@field tried boolean Whether a first try has ended, either way.
---@field changed moonpost.Condition
---@field private causes string[] What has been logged of this outage.
---@field private pause moonpost.Condition
---@field private loop moonpost.Loop
---@field private log moonpost.Log
local Link = {}
Link.__index = Link

---@param loop moonpost.Loop
---@param log moonpost.Log
---@param name string
---@return moonpost.Link
function Link.new(loop, log, name)
  return setmetatable({
    loop = loop,
    log = log,
    name = name,
    troubled_at = -math.huge,
    tried = false,
    changed = Condition.new(),
    causes = {},
    pause = Condition.new(),
  }, Link)
end

---@param err moonpost.Error
function Link:fail(err)
  local causes = self.causes
  local news = #causes < MOST_CAUSES
  for _, cause in ipairs(causes) do
    news = news and cause ~= err.message
  end
  -- A refusal of the very first try ends the command, which reports it.
  if news and (self.tried or err.code ~= "refused") then
    causes[#causes + 1] = err.message
    self.log:warn(err.message, { link = self.name })
  end
  self.trouble, self.troubled_at, self.tried = err, self.loop.now(), true
  self.changed:notify_all()
end

function Link:recover()
  if self.trouble then
    self.log:info("the server is back", { link = self.name })
  elseif self.tried then
    return
  end
  self.trouble, self.tried, self.causes = nil, true, {}
  self.changed:notify_all()
end

---Waits before another try: longer after each failure, and by chance, so that workers don't return all at once.
---@param failures integer
---@param deadline? number
function Link:back_off(failures, deadline)
  local chance = self.loop.host.random(1):byte() / 255
  local seconds = math.min(LAST_BACKOFF, FIRST_BACKOFF * 2 ^ (failures - 1)) * (0.5 + chance / 2)
  self.pause:wait(math.max(0, math.min(seconds, (deadline or math.huge) - self.loop.now())), true)
end

---Ends every wait in `back_off`.
function Link:hurry()
  self.pause:notify_all()
end

return Link
