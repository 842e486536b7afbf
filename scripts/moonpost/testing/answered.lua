-- The `waits` of `t:handle`: makes the record of a message whose waits have ended so.

local Item = require "moonpost.message.item"
local Workflow = require "moonpost.message.workflow"
local foreign = require "moonpost.testing.foreign"
local native = require "moonpost.native"
local outgoing = require "moonpost.message.outgoing"
local schema = require "moonpost.app.schema"

---@class moonpost.testing.Answered
---@field kind "sleep"|"wait"|"gather"
---@field name string
---@field key? string|integer
---@field event? moonpost.testing.Foreign|{ name: string } The one that came. Without it, the wait has timed out.
---@field items? { reply: string?, error: string? }[] A gather's, with each reply as JSON text. An empty one is pending.
---@field ending? "overflow"|"undone" Its replies were too large, or an operator had it undone here.

local a_string = schema.of_type "string"

---@param given any
---@param path string
---@return moonpost.StoredEvent
local function check_event(given, path)
  local fields = {}
  for name, value in pairs(schema.of_type "table"(given, path)) do
    fields[name] = name ~= "name" and value or nil
  end
  local message, properties = foreign.read(fields, path)
  local name = schema.name(given.name, path .. ".name")
  local encoded, reason = native.amqp.encode_properties(properties, 255)
  return {
    name = name,
    id = message.id or name,
    routing_key = message.routing_key or name,
    properties = encoded or schema.refuse(path, "the properties cannot be sent: %s", reason),
    body = message.body or message.data or "",
  }
end

local check = schema.list(schema.record {
  kind = { schema.choice("sleep", "wait", "gather"), required = '"wait"' },
  name = { schema.text(1, 100), required = '"payment"' },
  key = { outgoing.key },
  event = { check_event },
  items = { schema.list(schema.record { reply = { a_string }, error = { a_string } }) },
  ending = { schema.choice("overflow", "undone") },
})

local answered = {}

---Runs in a worker, and stores the outcomes of gathers' items.
---@param worker moonpost.Worker
---@param delivery moonpost.Delivery
---@param given moonpost.testing.Answered[]
---@return string record Empty if there is no wait, as is the next.
---@return string token That of the last.
function answered.seed(worker, delivery, given)
  local journal, now = {}, worker.host.time()
  for place, wait in ipairs(check(given, "t:handle.waits")) do
    local entry = { kind = wait.kind, name = wait.name, key = wait.key, at = now, ended = now }
    local event = wait.event and ("%016d"):format(place) .. Workflow.write_event(wait.event)
    entry.token, entry.count, entry.events =
      string.pack(">I4", place), #(wait.items or {}), { event and wait.event.name }
    entry.answer, journal[place] = Workflow.answer(event and "event" or wait.ending or "elapsed", event), entry
    for index, item in ipairs(wait.items or {}) do
      local outcome = item.error and Item.failed(item.error) or item.reply and Item.done(item.reply)
      if outcome then
        local mark =
          { app = "", consumer = delivery.consumer, digest = delivery.digest, token = entry.token, index = index }
        worker.workflows.gathers:seed(mark, outcome)
      end
    end
  end
  return journal[1] and Workflow.write(delivery, journal) or "", journal[1] and journal[#journal].token or ""
end

return answered
