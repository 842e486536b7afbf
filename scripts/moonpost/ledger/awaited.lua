-- The events that workflows wait for. Both keys lie in the partition of the event's key, which need not be the message's:
--
--   events:<consumer>:<key digest>   the key's events, and their order. It expires with the last of them.
--   waiters:<consumer>               for each wait: the start of its key's digest, its message's digest, its token, and the
--                                    events that it wants
--
-- An event is not used up, since it answers one wait of every message that asks for its key. A message knows from its own
-- journal which ones it has had.

local Pool = require "moonpost.async.pool"
local Workflow = require "moonpost.message.workflow"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local native = require "moonpost.native"

local START_BYTES, WAITER, PAGE = 10, "c14c4", 100

---@class moonpost.Awaited
---@field private ledger moonpost.Ledger
---@field private calls table<integer, moonpost.Batch>
local Awaited = {}
Awaited.__index = Awaited

Awaited.MAX_EVENTS = 1000

---@param ledger moonpost.Ledger
---@return moonpost.Awaited
function Awaited.new(ledger)
  local calls = ledger:script_batches("awaited", function()
    return Awaited.MAX_EVENTS, PAGE
  end)
  return setmetatable({ ledger = ledger, calls = calls }, Awaited)
end

---@class moonpost.EventWaiter
---@field digest string
---@field token string
---@field member string As the ledger has it.

---@param members string[] Of a set of waiters.
---@return moonpost.EventWaiter[]
local function read_waiters(members)
  local waiters = {}
  for index, member in ipairs(members) do
    local digest, token = string.unpack(WAITER, member, START_BYTES + 1)
    waiters[index] = { digest = digest, token = token, member = member }
  end
  return waiters
end

---@param consumer string
---@param key string
---@param after string The digest and token of the last waiter of the page before, or "".
---@param most integer
---@param deadline? number It raises if Redis stays away until then.
---@return moonpost.EventWaiter[]
function Awaited:waiters(consumer, key, after, most, deadline)
  local ledger, digest = self.ledger, native.digest(key)
  local set, start = ledger:prefix(ledger:partition(digest)) .. "waiters:" .. consumer, digest:sub(1, START_BYTES)
  local first, last = "(" .. start .. (after ~= "" and after .. "\255" or ""), "(" .. start .. ("\255"):rep(19)
  return read_waiters(errors.check(ledger:send({ "ZRANGEBYLEX", set, first, last, "LIMIT", 0, most }, deadline)))
end

---Keeps an event, unless it is kept already. Then it calls `answer` for each waiter that an event of its key answers.
---@param consumer string
---@param key string
---@param event moonpost.StoredEvent
---@param identity string The event's digest.
---@param keep number
---@param answer fun(digest: string, token: string, answer: string) May wait.
---@return boolean kept False if its key has too many events.
function Awaited:add(consumer, key, event, identity, keep, answer)
  local ledger, key_digest, record = self.ledger, native.digest(key), Workflow.write_event(event)
  local calls, plan = self.calls[ledger:partition(key_digest)], event.name .. " " .. duration.milliseconds(keep)
  local page = calls:call({ "add", consumer, key_digest, plan, native.hex(identity), record }, #record)
  if page == "full" then
    return false
  end
  repeat
    local places = {}
    for at = 2, #page, 2 do
      places[#places + 1] = at
    end
    Pool.each(ledger.loop, places, function(at)
      local digest, token = string.unpack(WAITER, page[at])
      answer(digest, token, Workflow.answer("event", page[at + 1]))
    end)
    page = page[1] ~= "" and calls:call { "offer", consumer, key_digest, page[1], "", "" }
  until not page
  return true
end

---@param journal moonpost.JournalEntry[]
---@return string wanted Each event that its last wait names, with the stamp of the last such event that it has had.
local function wanted_by(journal)
  local wait, had, words = journal[#journal], {}, {}
  for _, entry in ipairs(journal) do
    local event = entry.key == wait.key and Workflow.event(entry)
    if event then
      had[event.name] = event.stamp
    end
  end
  for index, name in ipairs(wait.events) do
    words[index] = name .. " " .. (had[name] or 0)
  end
  return table.concat(words, " ")
end

---Looks for the event that answers a message's last wait. See redis/awaited.lua for the actions.
---@param action "join"|"leave"
---@param consumer string
---@param digest string
---@param journal moonpost.JournalEntry[]
---@return string? answer
function Awaited:ask(action, consumer, digest, journal)
  local wait = journal[#journal]
  local key = native.digest(wait.key)
  local entry = { action, consumer, key, digest .. wait.token, wanted_by(journal), "" }
  local event = self.calls[self.ledger:partition(key)]:call(entry)
  return event ~= 0 and Workflow.answer("event", event) or nil
end

---Forgets a waiter whose wait has ended.
---@param consumer string
---@param key string
---@param digest string
---@param token string
function Awaited:forget(consumer, key, digest, token)
  local key_digest = native.digest(key)
  self.calls[self.ledger:partition(key_digest)]:call { "leave", consumer, key_digest, digest .. token, "", "" }
end

---Looks at a page of waiters, from a random place on, and forgets those whose wait has ended.
---@param consumer string
---@param partition integer
---@param waits fun(waiter: moonpost.EventWaiter): any May wait.
function Awaited:sweep(consumer, partition, waits)
  local ledger = self.ledger
  local set, start = ledger:prefix(partition) .. "waiters:" .. consumer, native.digest(ledger.ids:token())
  local page = ledger:send { "ZRANGEBYLEX", set, "[" .. start, "+", "LIMIT", 0, PAGE }
  local rest = #page < PAGE and ledger:send { "ZRANGEBYLEX", set, "-", "(" .. start, "LIMIT", 0, PAGE - #page } or {}
  Pool.each(ledger.loop, read_waiters(table.move(rest, 1, #rest, #page + 1, page)), function(waiter)
    if not waits(waiter) then
      ledger:send { "ZREM", set, waiter.member }
    end
  end)
end

return Awaited
