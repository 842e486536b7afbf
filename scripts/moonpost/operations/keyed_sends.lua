-- Tells how many of a command's sends with a key have not reached the broker. The confirms that it has seen do not say,
-- since any process may publish what waits in a key's line.

local Lines = require "moonpost.ledger.lines"
local task = require "moonpost.async.task"

local WAIT_SECONDS, LOOK_SECONDS = 5, 0.01

---@class moonpost.KeyedSends
---@field private worker moonpost.Worker
---@field private keys { key: string, count: integer, last: string }[]
---@field private by_key table<string, table>
---@field package failed integer
local KeyedSends = {}
KeyedSends.__index = KeyedSends

---@param worker moonpost.Worker
---@return moonpost.KeyedSends
function KeyedSends.new(worker)
  local self = setmetatable({ worker = worker, keys = {}, by_key = {}, failed = 0 }, KeyedSends)
  worker.events:subscribe("keyed sends", {
    send_failed = function()
      self.failed = self.failed + 1
    end,
  })
  return self
end

---@param envelope moonpost.Envelope One that was accepted.
function KeyedSends:add(envelope)
  local key = envelope.parked_as and envelope.intent.key
  if key then
    local entry = self.by_key[key] or { key = key, count = 0 }
    entry.count, entry.last, self.by_key[key] = entry.count + 1, envelope.parked_as, entry
    self.keys[#self.keys + 1] = entry.count == 1 and entry or nil
  end
end

---A key's sends leave in order, so the last one speaks for them all.
---@private
---@param entry { key: string, count: integer, last: string }
---@return integer count At most this many of them wait.
function KeyedSends:waiting(entry)
  local lines = self.worker.lines
  local answered, length = pcall(lines.length_with, lines, Lines.SENDS, entry.key, entry.last, self.worker:deadline())
  return answered and math.min(length, entry.count) or entry.count
end

---Waits a few seconds for them, while the broker takes publishes.
---@return integer count Those that still wait, or have failed.
function KeyedSends:await()
  local worker, count = self.worker, 0
  local deadline = worker.loop.now() + WAIT_SECONDS
  for _, entry in ipairs(self.keys) do
    local waiting = worker.ledger.redis.link.trouble and entry.count or self:waiting(entry)
    while
      waiting > 0
      and worker.publisher:usable()
      and worker.tally.sends.refused == 0
      and worker.loop.now() < deadline
    do
      task.sleep(LOOK_SECONDS)
      waiting = self:waiting(entry)
    end
    count = count + waiting
  end
  return count + self.failed
end

return KeyedSends
