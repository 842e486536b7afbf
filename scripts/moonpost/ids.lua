-- Message ids and tokens. Neither host names nor clocks go into them, so those cannot make two collide.

local uuids = require("moonpost.native").uuids

local UUID_LENGTH, STOCK = 36, 32

---@class moonpost.Ids
---@field private random fun(count: integer): string
---@field private stock string UUIDs, end to end. Making many at once keeps a send cheap.
---@field private used integer
---@field private count integer
---@field private token_start string
local Ids = {}
Ids.__index = Ids

---@param host moonpost.Host
---@return moonpost.Ids
function Ids.new(host)
  local count = string.unpack(">I5", host.random(5))
  return setmetatable({ random = host.random, stock = "", used = 0, count = count, token_start = host.random(10) }, Ids)
end

---@return string uuid Of version 4: 122 random bits.
function Ids:uuid()
  local used = self.used
  if used == #self.stock then
    self.stock, used = uuids(self.random(16 * STOCK)), 0
  end
  self.used = used + UUID_LENGTH
  return self.stock:sub(used + 1, used + UUID_LENGTH)
end

---@return string token 16 bytes. Those of one process sort by age.
function Ids:token()
  self.count = self.count + 1
  return string.pack(">c10I6", self.token_start, self.count)
end

return Ids
