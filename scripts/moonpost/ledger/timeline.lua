-- The full history of messages whose route or consumer has `trace = true`. It is best effort, and nothing waits for it.

local errors = require "moonpost.errors"
local native = require "moonpost.native"

local MOST_EVENTS, KEEP_MILLISECONDS = 100, 24 * 3600 * 1000

---@class moonpost.Timeline
---@field private ledger moonpost.Ledger
---@field private adds table<integer, moonpost.Batch>
local Timeline = {}
Timeline.__index = Timeline

---@param ledger moonpost.Ledger
---@return moonpost.Timeline
function Timeline.new(ledger)
  local adds = ledger:script_batches("timeline_add", function()
    return MOST_EVENTS, KEEP_MILLISECONDS
  end)
  return setmetatable({ ledger = ledger, adds = adds }, Timeline)
end

---@param id string
---@param event { event: string, [string]: string? }
function Timeline:add(id, event)
  local encoded = native.json.encode(event)
  if encoded and not self.ledger.redis.link.trouble then
    local digest = native.digest(id)
    self.adds[self.ledger:partition(digest)]:add { digest, encoded }
  end
end

---@param id string
---@param deadline number
---@return table[] events Oldest first, each with `at` in Unix seconds.
function Timeline:read(id, deadline)
  local ledger, digest, events = self.ledger, native.digest(id), native.json.array {}
  local key = ledger:prefix(ledger:partition(digest)) .. "timeline:" .. digest
  for index, line in ipairs(errors.check(ledger:send({ "LRANGE", key, 0, -1 }, deadline))) do
    local at, encoded = line:match "^(%d+) (.*)$"
    events[index] = native.json.decode(encoded)
    events[index].at = at / 1000
  end
  return events
end

return Timeline
