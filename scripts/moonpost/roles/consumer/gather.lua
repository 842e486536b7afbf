-- `msg:gather`, and the other end of it: an item's outcome.
--
-- Each item is a message with a mark. Its commit stages its outcome as an intent, which is then forwarded to the partition
-- of the message that gathers. An item that fails for good is reported there directly.

local Gathers = require "moonpost.ledger.gathers"
local Headers = require "moonpost.message.headers"
local Item = require "moonpost.message.item"
local Workflow = require "moonpost.message.workflow"
local errors = require "moonpost.errors"
local outage = require "moonpost.app.outage"
local outgoing = require "moonpost.message.outgoing"
local schema = require "moonpost.app.schema"
local steps = require "moonpost.roles.consumer.steps"
local text = require "moonpost.text"
local waits = require "moonpost.roles.consumer.waits"

local MAX_ITEMS = 100000
local check_options = schema.record { timeout = { waits.check_span } }

---What `msg:gather` returns.
---@class moonpost.Gathered
---@field done integer How many items are done.
---@field failed integer How many have failed for good.
---@field pending integer How many had no outcome at the timeout.
---@field results table<integer, any> What item i replied.
---@field errors table<integer, string> Why item i failed.

---@class moonpost.Attempt
---@field reply? string What it has replied, as JSON, if its message is an item.

local gather = {}

---@param name string
---@param format string
---@param ... any
local function refuse(name, format, ...)
  error(
    errors.new("limit", ("msg:gather %s: "):format(text.quote(name)) .. format:format(...), { permanent = true }),
    0
  )
end

---@param attempt moonpost.Attempt
---@param entry moonpost.JournalEntry
---@param route string
---@param list any[]
---@return boolean ours False if the lease has passed to another.
local function store_items(attempt, entry, route, list)
  local needs, delivery, app, bytes = attempt.consumer.needs, attempt.delivery, attempt.generation.app, 0
  local mark =
    { app = app.name, consumer = delivery.consumer, digest = delivery.digest, token = entry.token, index = 0 }
  -- A later life of the same identity must not have its items taken for duplicates.
  local start = steps.key(attempt, entry.name .. entry.token)
  -- The items may be 100,000, and go out later from any worker. So they have no spans of a send, and follow from this run.
  local origin = { ids = needs.origin.ids, host = needs.origin.host }
  return needs.workflows.gathers:store(delivery, entry, function(index)
    mark.index = index
    local options = { id = start:sub(1, -7) .. ("%06d"):format(index) }
    local envelope = outgoing.envelope(origin, app, route, list[index], options, attempt.traceparent)
    envelope.properties = Headers.mark_item(envelope.properties, Item.write_mark(mark))
    bytes = bytes + #envelope.body + #envelope.properties
    if bytes > Gathers.MAX_BYTES then
      refuse(entry.name, "its items take more than the limit of 64 MiB")
    end
    return envelope
  end)
end

---@param attempt moonpost.Attempt
---@param entry moonpost.JournalEntry
---@return moonpost.Gathered
local function read_outcomes(attempt, entry)
  local delivery, found = attempt.delivery, { done = 0, failed = 0, pending = entry.count, results = {}, errors = {} }
  if Workflow.ending(entry) == "overflow" then
    refuse(entry.name, "its items' replies take more than the limit of 64 MiB")
  end
  attempt.consumer.needs.workflows.gathers:read(delivery.consumer, delivery.digest, entry, function(index, outcome)
    local reply, reason = Item.read_outcome(outcome)
    found.pending = found.pending - 1
    if reply then
      found.done, found.results[index] = found.done + 1, steps.decode(reply)
    else
      found.failed, found.errors[index] = found.failed + 1, reason
    end
  end)
  return found
end

---@param attempt moonpost.Attempt
---@param name any
---@param route any
---@param list any
---@param options any
---@param stop moonpost.Stop
---@return moonpost.Gathered
function gather.run(attempt, name, route, list, options, stop)
  local timeout = check_options(options or {}, "msg:gather: options").timeout
  local entry = waits.recall(attempt, "gather", name, stop)
  local _ <close> = outage.watch(attempt, attempt.consumer.needs.ledger.redis.link, true)
  if not entry then
    outgoing.route(attempt.generation.app, route)
    if type(list) ~= "table" or (list[1] == nil and next(list) ~= nil) then
      errors.raise("invalid", "msg:gather: the items must be a list, not %s", text.quote(list))
    elseif #list > MAX_ITEMS then
      refuse(name, "it has %d items, and the limit is %d", #list, MAX_ITEMS)
    end
    entry = waits.new_entry(attempt, "gather", name)
    entry.count = #list
    if not store_items(attempt, entry, route, list) then
      stop(attempt, errors.new("interrupted", "its lease has passed to another worker"))
    end
    waits.begin(attempt, entry, timeout, stop)
  end
  return read_outcomes(attempt, entry)
end

---@param attempt moonpost.Attempt Of an item.
---@param data any
function gather.reply(attempt, data)
  local encoded, reason = steps.encode(attempt, data)
  if attempt.reply then
    errors.raise("invalid", "msg:reply was called twice, and a caller gets one answer")
  end
  attempt.reply = encoded or errors.raise("invalid", "msg:reply: an item's reply cannot be kept as JSON: %s", reason)
end

---Stages the outcome of an item whose run is about to commit for the last time.
---@param attempt moonpost.Attempt
function gather.stage_outcome(attempt)
  local needs, delivery, ending = attempt.consumer.needs, attempt.delivery, attempt.ending
  local outcome = ending and Item.failed(ending.kind .. ": " .. ending.reason) or Item.done(attempt.reply)
  local envelope, staged = outgoing.intent(needs.origin, { item = delivery.item }, outcome), steps.staged(attempt)
  envelope.partition = needs.ledger:partition(delivery.digest)
  needs.outbox:address(envelope)
  staged.sends[#staged.sends + 1], staged.bytes = envelope, staged.bytes + #outcome
end

return gather
