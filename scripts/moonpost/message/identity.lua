-- A message's identity within one consumer: 14 bytes by which the ledger knows it. It is stored, so it never changes.

local native = require "moonpost.native"

local identity = {}

---@type fun(routing_key: string, id: string): string
identity.of = native.identity

---@param name string What a consumer's `id` function returned.
---@param source? string A CloudEvent's id is unique only within its source.
---@return string digest
function identity.named(name, source)
  return source and identity.of("\1", string.pack(">s4", source) .. name) or identity.of("\0", name)
end

return identity
