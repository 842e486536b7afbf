-- The queues and bindings that an app's workers have declared, kept because AMQP cannot list them. It is how a worker
-- finds what an earlier version of the app left on the broker. One hash in partition 0 holds it.

local native = require "moonpost.native"

---@class moonpost.InventoryItem
---@field kind "queue"|"wait"|"binding"
---@field queue string
---@field consumer? string Whose queue it is. Absent for Moonpost's own queues.
---@field foreign? boolean The consumer has `declare = false`.
---@field target? string Where a wait queue leads.
---@field exchange? string
---@field pattern? string

---Items by their ids.
---@alias moonpost.InventoryItems table<string, moonpost.InventoryItem>

---@class moonpost.Inventory
---@field private ledger moonpost.Ledger
local Inventory = {}
Inventory.__index = Inventory

---@param ledger moonpost.Ledger
---@return moonpost.Inventory
function Inventory.new(ledger)
  return setmetatable({ ledger = ledger }, Inventory)
end

---@param item moonpost.InventoryItem
---@return string id Short, since each worker's report lists those of its app.
function Inventory.id(item)
  local identity = string.pack("s2s2s2s2", item.kind, item.queue, item.exchange or "", item.pattern or "")
  return native.hex(native.digest(identity)):sub(1, 12)
end

---@private
---@param verb string
---@param words string[]
---@param deadline number
---@return any reply Nil if Redis did not answer by the deadline.
function Inventory:call(verb, words, deadline)
  local command = table.move(words, 1, #words, 3, { verb, self.ledger:prefix(0) .. "topology" })
  return (self.ledger:send(command, deadline))
end

---@param deadline number
---@return moonpost.InventoryItems?
function Inventory:read(deadline)
  local reply, items = self:call("HGETALL", {}, deadline), {}
  for at = 1, #(reply or {}), 2 do
    local item = native.amqp.decode_table(reply[at + 1])
    items[reply[at]] = item and type(item.queue) == "string" and item or nil
  end
  return reply and items
end

---@param items moonpost.InventoryItem[]
---@param deadline number
---@return boolean added
function Inventory:add(items, deadline)
  local words = {}
  for index, item in ipairs(items) do
    words[2 * index - 1], words[2 * index] = Inventory.id(item), assert(native.amqp.encode_table(item))
  end
  return not items[1] or self:call("HSET", words, deadline) ~= nil
end

---@param item moonpost.InventoryItem
---@param deadline number
function Inventory:remove(item, deadline)
  self:call("HDEL", { Inventory.id(item) }, deadline)
end

return Inventory
