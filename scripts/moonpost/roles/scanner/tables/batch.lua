-- Publishes a batch of claimed rows, and writes back what became of each.
--
-- A confirm gives status 1. A nack or a return counts an attempt, and an outage counts none. Status 2 follows the
-- failed queue's confirm: when the route's retries are used up, and at once for a row that makes no message.

local Condition = require "moonpost.async.condition"
local Store = require "moonpost.roles.scanner.tables.store"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local outgoing = require "moonpost.message.outgoing"
local text = require "moonpost.text"
local wire = require "moonpost.message.wire"

local JSON = { content_type = "application/json" }
local NOTICE_RETRY_SECONDS, MAX_REASON = 10, 2000

---@class moonpost.RowOutcome
---@field change "sent"|"postpone"|"retry"|"failed"
---@field seconds? number
---@field attempts? integer
---@field reason? string

---Rows that fared alike, and so take one statement.
---@class moonpost.RowGroup
---@field outcome moonpost.RowOutcome
---@field [integer] moonpost.TableRow

---@type moonpost.RowOutcome, moonpost.RowOutcome
local SENT, AWAY = { change = "sent" }, { change = "postpone" }

local batch = {}

---@param row moonpost.TableRow
---@return moonpost.Properties?
local function properties_of(row)
  return row.body and row.body:find "^%s*[{[]" and JSON or nil
end

---@param app moonpost.AppSpec
---@param written string?
---@return table?
local function headers_of(app, written)
  if not written or written:find "^%s*$" or written == "null" then
    return nil
  elseif #written > Store.HEADERS_BYTES then
    errors.raise("limit", "the headers have more than %d bytes", Store.HEADERS_BYTES)
  end
  local headers, reason = json.decode(written, app.limits.nesting)
  if not (headers and written:find "^%s*{") then
    errors.raise(
      "invalid",
      "the headers %s are not a JSON object%s",
      text.quote(written),
      reason and ": " .. reason or ""
    )
  end
  return headers
end

---@param worker moonpost.Worker
---@param row moonpost.TableRow
---@return moonpost.Envelope
local function envelope_of(worker, row)
  local app = worker.app
  if not row.body then
    local message =
      "the body has more than %d bytes (limits.body), so only the row holds it: mend that, and set status 0"
    errors.raise("limit", message, app.limits.body)
  end
  local options = { id = row.id, headers = headers_of(app, row.headers), properties = properties_of(row) }
  return outgoing.envelope(worker, app, row.route, row.body, options)
end

---As much of a faulty row as a replay could send. Without its body it gets no route, and so cannot be replayed.
---@param worker moonpost.Worker
---@param name string
---@param row moonpost.TableRow
---@return moonpost.Envelope
local function remains_of(worker, name, row)
  local id = pcall(outgoing.id, worker.app, row.id) and row.id or ("%s:%d"):format(name, row.seq)
  local content_type = (properties_of(row) or {}).content_type or "text/plain"
  local readable, headers = pcall(headers_of, worker.app, row.headers)
  local route = row.body and row.route ~= "" and text.clip(row.route, 200) or nil
  return {
    id = id,
    route = route,
    exchange = "",
    routing_key = route or "",
    properties = readable and wire.properties(id, content_type, headers) or assert(wire.properties(id, content_type)),
    body = row.body or "",
  }
end

---@param worker moonpost.Worker
---@param name string
---@param row moonpost.TableRow
---@param deadline number
---@return moonpost.RowOutcome
local function publish(worker, name, row, deadline)
  local producer, attempts = worker.producer, row.attempts
  ---@type boolean, any
  local made, envelope = pcall(envelope_of, worker, row)
  local reason
  if made then
    local waits = worker.app.routes[row.route].retry
    local _, err = producer:transmit(envelope, deadline)
    if not err then
      producer.counts.confirmed = producer.counts.confirmed + 1
      producer:trace(envelope, "confirmed")
      return SENT
    elseif err.code ~= "refused" then
      return AWAY
    end
    producer.counts.refused = producer.counts.refused + 1
    attempts, reason = math.max(0, math.min(attempts, #waits)) + 1, text.clip(err.message, MAX_REASON)
    if waits[attempts] then
      worker.log:warn(
        reason,
        { id = row.id, table = name, attempt = attempts, retry_in = duration.format(waits[attempts]) }
      )
      return { change = "retry", seconds = waits[attempts], attempts = attempts, reason = reason }
    end
  else
    reason, envelope = text.line(text.clip(tostring(envelope), MAX_REASON)), remains_of(worker, name, row)
  end
  envelope.attempts = attempts
  local notice = producer:notice(envelope, "publish", ("row %d of %s: %s"):format(row.seq, name, reason))
  local _, err = worker.publisher:send(notice, deadline)
  if err and err.code ~= "refused" then
    return AWAY
  end
  return { change = err and "retry" or "failed", seconds = NOTICE_RETRY_SECONDS, attempts = attempts, reason = reason }
end

---@param worker moonpost.Worker
---@param name string The table's.
---@param rows moonpost.TableRow[]
---@param seconds number How long to wait for the broker.
---@return moonpost.RowGroup[]
function batch.publish(worker, name, rows, seconds)
  local deadline, done, left = worker.loop.now() + seconds, Condition.new(), #rows
  local groups, by_key = {}, {}
  local function run(row)
    local outcome = publish(worker, name, row, deadline)
    local key = outcome.reason
        and table.concat({ outcome.change, outcome.attempts, outcome.seconds, outcome.reason }, " ")
      or outcome.change
    if not by_key[key] then
      by_key[key] = { outcome = outcome }
      groups[#groups + 1] = by_key[key]
    end
    table.insert(by_key[key], row)
    left = left - 1
    if left == 0 then
      done:notify()
    end
  end
  for _, row in ipairs(rows) do
    worker.loop:spawn(run, row)
  end
  done:wait()
  return groups
end

---Raises if the database fails, and leaves in `groups` what is still to be written.
---@param store moonpost.TableStore
---@param groups moonpost.RowGroup[]
function batch.record(store, groups)
  while groups[1] do
    local group = groups[1]
    local outcome = group.outcome
    if outcome.change == "sent" then
      store:sent(group)
    elseif outcome.change == "postpone" then
      store:postpone(group, 0)
    elseif outcome.change == "retry" then
      store:retry(group, outcome.seconds, outcome.attempts, outcome.reason)
    else
      store:failed(group, outcome.attempts, outcome.reason)
    end
    table.remove(groups, 1)
  end
end

return batch
