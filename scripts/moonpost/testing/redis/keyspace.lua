-- One database of the in-memory Redis: typed values under keys that may expire.

local reply = require "moonpost.testing.redis.reply"

---@alias moonpost.testing.Kind "string"|"hash"|"list"|"set"|"zset"

---A string is in `text`. A collection has `size` members, in `map` or `items` or both.
---@class moonpost.testing.Value
---@field kind moonpost.testing.Kind
---@field expires? integer Unix milliseconds.
---@field text string
---@field size integer
---@field map table<string, any>
---@field items any[]

---@class moonpost.testing.Keyspace
---@field redis moonpost.testing.Redis
---@field values table<string, moonpost.testing.Value> Expired ones too, until they are asked for.
local Keyspace = {}
Keyspace.__index = Keyspace

---@param redis moonpost.testing.Redis
---@return moonpost.testing.Keyspace
function Keyspace.new(redis)
  return setmetatable({ redis = redis, values = {} }, Keyspace)
end

---@param key string
---@param kind? moonpost.testing.Kind Any other kind fails the command.
---@return moonpost.testing.Value?
function Keyspace:find(key, kind)
  local value = self.values[key]
  if not value then
    return nil
  elseif value.expires and value.expires < self.redis:milliseconds() then
    self.values[key] = nil
    return nil
  elseif kind and value.kind ~= kind then
    reply.fail "WRONGTYPE Operation against a key holding the wrong kind of value"
  end
  return value
end

local EMPTY = { size = 0, map = {}, items = {} }

---A collection for reading, which is empty if the key is missing.
---@param key string
---@param kind moonpost.testing.Kind
---@return moonpost.testing.Value
function Keyspace:read(key, kind)
  return self:find(key, kind) or EMPTY
end

---A collection for writing. The caller adds to it, or calls `tidy`.
---@param key string
---@param kind moonpost.testing.Kind
---@return moonpost.testing.Value
function Keyspace:open(key, kind)
  local value = self:find(key, kind)
  if not value then
    value = { kind = kind, size = 0, map = {}, items = {} } --[[@as any]]
    self.values[key] = value
  end
  return value
end

---Deletes a collection that has become empty.
---@param key string
function Keyspace:tidy(key)
  if self.values[key] and self.values[key].size == 0 then
    self.values[key] = nil
  end
end

---@return string[] keys Sorted.
function Keyspace:keys()
  local keys = {}
  for key in pairs(self.values) do
    keys[#keys + 1] = self:find(key) and key or nil
  end
  table.sort(keys)
  return keys
end

return Keyspace
