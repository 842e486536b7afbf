-- An envelope is a message on its way out. This file writes and reads its stored form, the outbox record.

local amqp = require("moonpost.native").amqp

-- bindings/amqp/records.c writes it: format, attempts, time, route, exchange, routing key, extras, properties, body.
local FORMAT, RECORD = 1, ">BBI6s1s1s1s4s4"

---@class moonpost.CheckPlan
---@field after number[] The seconds before each check.
---@field expect string[] The consumers whose receipts are expected.

---A step that a send takes in the ledger before any publish: see roles/producer/intents.lua.
---@class moonpost.Intent
---@field key? string It waits in this key's line: that of sends, or that of `consumer`.
---@field consumer? string For a replay.
---@field name? string For a replay: the digest of its failure record.
---@field debounce? { key: string, wait: number, max: number, ticket: integer? }
---@field cancel? { route: string, id: string } It is no message, but withdraws these delayed sends.
---@field item? string It is no message, but the outcome of the item with this mark.

---What a send carries beyond its message. Records, checks and notices store it under the name `extras`.
---@class moonpost.Extras
---@field check? moonpost.CheckPlan Check delivery, as the route stood at the send.
---@field hollow? boolean There is no copy of the data; the route's `resend` hook has it.
---@field intent? moonpost.Intent
---@field round? integer How often this send has been replayed.
---@field failure? string The failure record that a confirm turns to `success`.
---@field retry_of? string The consumer whose retry or replay this is. If it is refused, it goes to that one's present queue.

---@class moonpost.Envelope: moonpost.Publish, moonpost.Extras
---@field route? string Absent on our own hops, which are tried until they succeed.
---@field id? string
---@field attempts? integer Publishes that the broker refused.
---@field source? string The row of a message table that it came from, for the report of its failure.
---@field at? number When it was accepted, in Unix seconds.
---@field delay? number Seconds until a scanner publishes it. Without this and `due_at`, its sender does at once.
---@field due_at? number When a scanner publishes it, in Unix seconds.
---@field token? string Names its outbox record, unless it is in a bundle; or its row of a message table.
---@field bundle? moonpost.Bundle The record that it shares with others.
---@field partition? integer
---@field taken? moonpost.Taken Its place in its key's line, in place of an outbox record.
---@field parked_as? string Its name in its key's line, once this process has put it there.
---@field forwarding? moonpost.Waiter This process is carrying out its intent; `done` says that it has.
---@field span? moonpost.Span That of its send, if that is sampled.
---@field deadline? number Until when its sender waits.
---@field confirming? moonpost.Waiter Its sender also waits for the broker.

local Envelope = {}

---The route of a reply. With a route, even a worker that knows no replies gives up on one whose caller has gone.
Envelope.REPLY = "(reply)"

---@param list any
---@param sound fun(value: any): boolean
---@return boolean
local function is_list_of(list, sound)
  if type(list) ~= "table" or not list[1] then
    return false
  end
  for _, value in ipairs(list) do
    if not sound(value) then
      return false
    end
  end
  return true
end

---@param seconds any
---@return boolean
local function is_span(seconds)
  return type(seconds) == "number" and seconds > 0 and seconds < 1e9
end

---@param plan any
---@return boolean
local function is_plan(plan)
  return type(plan) == "table"
    and is_list_of(plan.after, is_span)
    and is_list_of(plan.expect, function(name)
      return type(name) == "string"
    end)
end

---@param value any
---@return boolean
local function is_short(value)
  return type(value) == "string" and #value <= 255
end

---@param intent any
---@return boolean
local function is_intent(intent)
  if type(intent) ~= "table" or not (intent.key == nil or is_short(intent.key)) then
    return false
  end
  local cancel, debounce = intent.cancel, intent.debounce
  if intent.item then
    return type(intent.item) == "string"
  elseif cancel then
    return type(cancel) == "table" and is_short(cancel.route) and is_short(cancel.id)
  elseif debounce then
    return type(debounce) == "table"
      and is_short(debounce.key)
      and is_span(debounce.wait)
      and is_span(debounce.max)
      and math.type(debounce.ticket or 0) == "integer"
  end
  return intent.key ~= nil
    and (not intent.consumer or (is_short(intent.consumer) and is_short(intent.name) and #intent.name == 14))
end

---@param from moonpost.Extras
---@return moonpost.Extras? stored Nil if there is nothing to store.
function Envelope.write_extras(from)
  if from.check or from.hollow or from.round or from.failure or from.retry_of or from.intent then
    return {
      check = from.check,
      hollow = from.hollow,
      round = from.round,
      failure = from.failure,
      retry_of = from.retry_of,
      intent = from.intent,
    }
  end
end

---@param stored any It comes from outside this process.
---@param into moonpost.Extras
---@return boolean sound If not, nothing is filled in.
function Envelope.read_extras(stored, into)
  local sound = type(stored) == "table"
    and type(stored.failure or "") == "string"
    and type(stored.retry_of or "") == "string"
    and math.type(stored.round or 0) == "integer"
    and (not stored.check or is_plan(stored.check))
    and (not stored.intent or is_intent(stored.intent))
    and amqp.encode_table(stored) ~= nil
  if sound then
    into.check, into.hollow, into.round, into.failure = stored.check, stored.hollow, stored.round, stored.failure
    into.retry_of, into.intent = stored.retry_of, stored.intent
  end
  return sound
end

---@param envelope moonpost.Envelope
---@return string record
function Envelope.write(envelope)
  local extras = Envelope.write_extras(envelope)
  return amqp.write_records({ envelope }, { extras and assert(amqp.encode_table(extras)) })
end

---@param envelopes moonpost.Envelope[] New sends without a check or an intent, which therefore have no extras.
---@return string bundle Their records, and then the size of each.
function Envelope.write_bundle(envelopes)
  return amqp.write_records(envelopes, {}, true)
end

---@param record string
---@return moonpost.Envelope?
---@return string? reason
function Envelope.read(record)
  local ok, format, attempts, at, route, exchange, routing_key, extras, properties, rest =
    pcall(string.unpack, RECORD, record)
  local envelope = { attempts = attempts, exchange = exchange, routing_key = routing_key, properties = properties }
  if not ok or format ~= FORMAT or (extras ~= "" and not Envelope.read_extras(amqp.decode_table(extras), envelope)) then
    return nil, "the outbox record is corrupt"
  elseif not amqp.decode_properties(properties, true, 255) then
    return nil, "the outbox record's properties are corrupt"
  end
  envelope.at, envelope.route = at / 1000, route ~= "" and route or nil
  envelope.optional = route == Envelope.REPLY or nil
  envelope.id, envelope.body = amqp.peek(properties), record:sub(rest)
  return envelope
end

return Envelope
