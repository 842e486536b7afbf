-- Message ids and tokens. Neither host names nor clocks go into them, so those cannot make two collide.

local uuids = require("moonpost.native").uuids

local STOCK = 32

---@class moonpost.Ids
---@field private random fun(count: integer): string
---@field private stock string[] UUIDs. Making many at once keeps a send cheap.
---@field private left integer How many of them are not yet given out.
---@field private count integer
---@field private token_start string
local Ids = {}
Ids.__index = Ids

---@param host moonpost.Host
---@return moonpost.Ids
function Ids.new(host)
  local count = string.unpack(">I5", host.random(5))
  return setmetatable({ random = host.random, stock = {}, left = 0, count = count, token_start = host.random(10) }, Ids)
end

---@return string uuid Of version 4: 122 random bits.
function Ids:uuid()
  local left = self.left
  if left == 0 then
    self.stock, left = uuids(self.random(16 * STOCK)), STOCK
  end
  self.left = left - 1
  return self.stock[left]
end

---@return string token 16 bytes. Those of one process sort by age.
function Ids:token()
  self.count = self.count + 1
  return string.pack(">c10I6", self.token_start, self.count)
end

return Ids
