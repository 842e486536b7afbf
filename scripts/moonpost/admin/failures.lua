-- The API for failures: their groups, pages and searches, one in full, and the jobs that replay or discard them.

local Request = require "moonpost.admin.request"
local Selection = require "moonpost.admin.selection"
local content = require "moonpost.message.body"
local errors = require "moonpost.errors"
local failed_store = require "moonpost.operations.failures"
local native = require "moonpost.native"
local reply = require "moonpost.admin.reply"
local search = require "moonpost.message.search"
local text = require "moonpost.text"

local json = native.json

local REDIS_SECONDS, SEARCH_SECONDS, SHOWN_BYTES = 5, 0.2, 64 * 1024
local LIST = { status = "text", cause = "text", consumer = "text", q = "text", cursor = "number", limit = "number" }
local JOB = {
  action = "string",
  step = "string",
  steps = "table",
  refs = "table",
  versions = "table",
  all = "boolean",
  cause = "string",
  consumer = "string",
  q = "string",
  before = "number",
}

local failures = {}

---@param worker moonpost.Worker
---@return number
local function soon(worker)
  return worker.loop.now() + REDIS_SECONDS
end

---@param record moonpost.FailureRecord|moonpost.Failure
---@return table
local function shown(record)
  local printable = failed_store.printable(record)
  printable.cause = record.cause and native.hex(record.cause)
  return printable
end

---@type moonpost.Answer
function failures.causes(admin, request)
  local given = request:parameters { q = "text", cause = "text", limit = "number" }
  local words, rows, causes, total = search.fold(given.q or ""), Request.rows(given.limit), json.array {}, 0
  local records, last_at = 0, 0
  local only = given.cause and Selection.new(admin.worker, given).query.cause
  for _, group in ipairs(admin.worker.failures:causes(soon(admin.worker))) do
    if (only or group.cause) == group.cause and (words == "" or search.holds(group.cause, words)) then
      total, records, last_at = total + 1, records + group.count, math.max(last_at, group.last_at)
      if total <= rows then
        group.cause, group.owner, group.error = native.hex(group.cause), text.utf8(group.owner), text.utf8(group.error)
        causes[total] = group
      end
    end
  end
  return reply.json { causes = causes, total = total, count = records, last_at = last_at }
end

---A search looks for a fifth of a second, and gives a cursor to go on from. A whole id is found at once, by its index;
---its records of another status or cause come as `elsewhere`.
---@type moonpost.Answer
function failures.list(admin, request)
  local worker, given = admin.worker, request:parameters(LIST)
  local selection, rows, records = Selection.new(worker, given), Request.rows(given.limit), json.array {}
  local elsewhere = json.array {}
  for _, record in ipairs(given.q and not given.cursor and worker.failures:find(given.q, soon(worker)) or {}) do
    table.insert(selection:matches(record) and records or elsewhere, shown(record))
  end
  local began = worker.loop.now()
  repeat
    for _, record in ipairs(selection:page(math.max(1, rows - #records))) do
      records[#records + 1] = record.id ~= given.q and shown(record) or nil
    end
  until selection.finished or #records >= rows or worker.loop.now() - began > SEARCH_SECONDS
  local cursor = selection.query.cursor
  return reply.json {
    failures = records,
    cursor = cursor and tostring(cursor),
    scanned = selection.scanned,
    elsewhere = elsewhere,
  }
end

---@param worker moonpost.Worker
---@param ref string
---@return moonpost.Failure
local function read(worker, ref)
  local record = worker.failures:get(ref, soon(worker))
    or errors.raise("missing", "there is no failure record %s; it may have been discarded", text.quote(ref))
  return failed_store.detail(worker, record, soon(worker))
end

---@param bytes string
---@return string start Cut between characters, if it is text.
local function start_of(bytes)
  local is_long_text = #bytes > SHOWN_BYTES and utf8.len(bytes)
  return bytes:sub(1, is_long_text and utf8.offset(bytes, 0, SHOWN_BYTES + 1) - 1 or SHOWN_BYTES)
end

---Cuts a message down to what is shown of it.
---@param message table
---@param limits moonpost.Limits
---@return table facts What else is to be said of its body.
local function shorten(message, limits)
  local body, properties = message.body, native.amqp.encode_properties(message.properties, 255)
  local unpacked = body and properties and content.unpack(body, properties, limits)
  local inflated = unpacked ~= body and unpacked and utf8.len(unpacked) and unpacked or nil
  message.body, message.data = body and start_of(body), nil
  return {
    body_size = body and #body,
    inflated = inflated and start_of(inflated),
    inflated_size = inflated and #inflated,
  }
end

---With `unless`, a page that follows a record is spared the reading of a message that it has already.
---@type moonpost.Answer
function failures.show(admin, request, ref)
  local worker, known = admin.worker, request:parameters({ unless = "text" }).unless
  local record = known and worker.failures:get(ref, soon(worker))
  if record and known == record.version .. "-" .. record.resends then
    return reply.json { unchanged = true }
  end
  local failure = read(worker, ref)
  local facts = shorten(failure, worker.app.limits)
  local new_facts = failure.replacement and shorten(failure.replacement, worker.app.limits) or {}
  local printable = shown(failure)
  for name, value in pairs(facts) do
    printable[name] = value
  end
  for name, value in pairs(new_facts) do
    printable.replacement[name] = value
  end
  return reply.json(printable)
end

---@type moonpost.Answer
function failures.body(admin, request, ref)
  local failure, which = read(admin.worker, ref), request:parameters({ which = "text" }).which
  local body = (which == "replacement" and (failure.replacement or {}) or failure).body
    or errors.raise("missing", "this failure record holds no message")
  local answer = reply.bytes(200, "application/octet-stream", body)
  answer.headers["Content-Disposition"] = "attachment"
  return answer
end

---@type moonpost.Answer
function failures.start_job(admin, request)
  return reply.json(admin.jobs:start(request:fields(JOB)), 202)
end

---@type moonpost.Answer
function failures.list_jobs(admin)
  return reply.json { jobs = admin.jobs:list() }
end

---@type moonpost.Answer
function failures.show_job(admin, _, id)
  return reply.json(admin.jobs:get("read", id))
end

---@type moonpost.Answer
function failures.stop_job(admin, _, id)
  return reply.json(admin.jobs:get("stop", id))
end

return failures
