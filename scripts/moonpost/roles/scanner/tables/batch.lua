-- A batch of claimed rows: hands them to the producer as messages, hears what became of each, and writes that back.
--
-- A confirm gives status 1. Status 2 follows the report of a failure: when the route's retries are used up, and at once
-- for a row that makes no message. A row with a key gets status 1 once its key's line in the ledger has it.

local Condition = require "moonpost.async.condition"
local Headers = require "moonpost.message.headers"
local Store = require "moonpost.roles.scanner.tables.store"
local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local outgoing = require "moonpost.message.outgoing"
local text = require "moonpost.text"

local JSON = { content_type = "application/json" }
local MAX_REASON = 2000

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

---@class moonpost.RowBatch: moonpost.Home
---@field package rows table<moonpost.Envelope, moonpost.TableRow> Those whose outcome is open.
---@field package groups moonpost.RowGroup[]
---@field package by_key table<string, moonpost.RowGroup>
---@field package settled moonpost.Condition
local RowBatch = {}
RowBatch.__index = RowBatch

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

---@param origin moonpost.Origin
---@param app moonpost.AppSpec
---@param row moonpost.TableRow
---@return moonpost.Envelope
local function envelope_of(origin, app, row)
  if not row.body then
    local message =
      "the body has more than %d bytes (limits.body), so only the row holds it: mend that, and set status 0"
    errors.raise("limit", message, app.limits.body)
  end
  for _, column in ipairs(row.unchecked and { "route", "id", "key", "headers", "body" } or {}) do
    if not utf8.len(row[column] or "") then
      errors.raise("invalid", "its %s is not UTF-8, which a database of encoding SQL_ASCII lets pass", column)
    end
  end
  local options = { id = row.id, headers = headers_of(app, row.headers), properties = properties_of(row) }
  options.key = row.key ~= "" and row.key or nil
  local envelope = outgoing.envelope(origin, app, row.route, row.body, options)
  envelope.attempts = math.max(0, math.min(row.attempts, #app.routes[row.route].retry))
  return envelope
end

---As much of a faulty row as a replay could send. Without its body it gets no route, and so cannot be replayed.
---@param app moonpost.AppSpec
---@param name string
---@param row moonpost.TableRow
---@return moonpost.Envelope
local function remains_of(app, name, row)
  local id = pcall(outgoing.id, app, row.id) and row.id or ("%s:%d"):format(name, row.seq)
  local content_type = (properties_of(row) or {}).content_type or "text/plain"
  local readable, headers = pcall(headers_of, app, row.headers)
  local route = row.body and row.route ~= "" and text.clip(row.route, 200) or nil
  return {
    id = id,
    route = route,
    exchange = "",
    routing_key = route or "",
    properties = readable and Headers.encode(id, content_type, headers) or assert(Headers.encode(id, content_type)),
    body = row.body or "",
    attempts = row.attempts,
  }
end

---@package
---@param envelope moonpost.Envelope
---@param outcome moonpost.RowOutcome
function RowBatch:note(envelope, outcome)
  local row = self.rows[envelope]
  if not row then
    return -- The batch has stopped waiting for it.
  end
  local key = ("%s %s %s %s"):format(outcome.change, outcome.attempts, outcome.seconds, outcome.reason)
  if not self.by_key[key] then
    self.by_key[key] = { outcome = outcome }
    table.insert(self.groups, self.by_key[key])
  end
  table.insert(self.by_key[key], row)
  self.rows[envelope] = nil
  self.settled:notify()
end

---A claimed row is ours already.
function RowBatch.take() end

---@param envelopes moonpost.Envelope[]
function RowBatch:forget(envelopes)
  for _, envelope in ipairs(envelopes) do
    self:note(envelope, SENT)
  end
end

---@param envelope moonpost.Envelope
function RowBatch:leave(envelope)
  self:note(envelope, AWAY)
end

---@param envelope moonpost.Envelope
---@param reason string
function RowBatch:postpone(envelope, reason)
  reason = text.clip(reason, MAX_REASON)
  self:note(envelope, { change = "retry", seconds = envelope.delay, attempts = envelope.attempts, reason = reason })
end

---@param envelope moonpost.Envelope
---@param reason string
function RowBatch:drop(envelope, reason)
  self:note(envelope, { change = "failed", attempts = envelope.attempts, reason = text.clip(reason, MAX_REASON) })
end

---@param needs moonpost.TableNeeds
---@param app moonpost.AppSpec
---@param name string The table's.
---@param rows moonpost.TableRow[]
---@param seconds number How long to wait for the broker.
---@return moonpost.RowBatch
function RowBatch.publish(needs, app, name, rows, seconds)
  local self = setmetatable({ rows = {}, groups = {}, by_key = {}, settled = Condition.new() }, RowBatch)
  local all, sound = {}, {}
  for index, row in ipairs(rows) do
    ---@type boolean, any
    local made, result = pcall(envelope_of, needs.origin, app, row)
    local envelope = made and result or remains_of(app, name, row)
    all[index], self.rows[envelope], envelope.source = envelope, row, ("row %d of %s"):format(row.seq, name)
    if made then
      envelope.token = envelope.intent and envelope.source -- So its line knows a row that comes twice.
      sound[#sound + 1] = envelope
    else
      needs.loop:spawn(function()
        local reason = text.line(text.clip(tostring(result), MAX_REASON))
        needs.fail(envelope, "publish", reason)
        self:drop(envelope, reason)
      end)
    end
  end
  if needs.publisher:await_room() then
    needs.publish(sound, self)
    self.settled:await(function()
      return not next(self.rows)
    end, seconds)
  end
  for _, envelope in ipairs(all) do
    self:leave(envelope)
  end
  return self
end

---Raises if the database fails, and keeps what is still to be written.
---@param store moonpost.TableStore
function RowBatch:record(store)
  local groups = self.groups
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

return RowBatch
