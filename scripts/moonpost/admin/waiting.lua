-- The API for messages that wait: list them, read one whole, and end its wait.

local Request = require "moonpost.admin.request"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local operations = require "moonpost.operations.waiting"
local reply = require "moonpost.admin.reply"
local text = require "moonpost.text"

local LOOK_SECONDS, LEAST_STRETCH = 0.2, 20
local LIST = { consumer = "text", wait = "text", event = "text", key = "text", older_than = "text", q = "text" }
LIST.cursor, LIST.limit = "text", "number"

local waiting = {}

---Redis decides where a stretch ends, so a page may have somewhat more than `limit`.
---@type moonpost.Answer
function waiting.list(admin, request)
  local worker, given = admin.worker, request:parameters(LIST)
  local age = given.older_than and duration.parse(given.older_than)
  if given.older_than and not age then
    errors.raise("invalid", "older_than: %s is not a duration (try 2h)", text.quote(given.older_than))
  end
  local filter = { consumer = given.consumer, wait = given.wait, event = given.event, key = given.key, words = given.q }
  filter.before = age and worker.host.time() - age
  local rows, found, began = Request.rows(given.limit), json.array {}, worker.loop.now()
  local scan = operations.scan(worker, filter, given.cursor)
  while scan.cursor and #found < rows and worker.loop.now() - began < LOOK_SECONDS do
    scan:advance(math.max(rows - #found, LEAST_STRETCH), function(waiter)
      found[#found + 1] = operations.printable(worker, waiter)
    end)
  end
  return reply.json { waiting = found, cursor = scan.cursor, scanned = scan.scanned }
end

---@param worker moonpost.Worker
---@param ref string
---@return moonpost.WaitingMessage
local function waiter_of(worker, ref)
  return operations.get(worker, ref)
    or errors.raise("missing", "no message %s waits; its wait may have ended", text.quote(ref))
end

---@type moonpost.Answer
function waiting.show(admin, _, ref)
  return reply.json(operations.detail(admin.worker, waiter_of(admin.worker, ref)))
end

---@param action "wake"|"cancel"|"undo"
---@return moonpost.Answer
function waiting.ending(action)
  return function(admin, request, ref)
    local worker, version = admin.worker, request:parameters({ version = "text" }).version
    local waiter = waiter_of(worker, ref)
    if version and text.unhex(version) ~= waiter.wait.token then
      errors.raise("conflict", "it has gone on to wait %s meanwhile", text.quote(waiter.wait.name))
    end
    errors.check(operations.interrupt(worker, waiter, action, operations.served(worker)))
    return reply.json({ ref = ref, action = action }, 202)
  end
end

return waiting
