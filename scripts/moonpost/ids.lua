-- Message ids and tokens. Each is a random start of this process's own plus a count, so neither host names nor
-- clocks can make two collide.

local hex = require("moonpost.native").hex

---@class moonpost.Ids
---@field private count integer
---@field private uuid_format string
---@field private token_start string
local Ids = {}
Ids.__index = Ids

---@param host moonpost.Host
---@return moonpost.Ids
function Ids.new(host)
  local digits = hex(host.random(9))
  local uuid_format = ("%s-%s-4%s-8%s-%%012x"):format(digits:match "^(........)(....)(...)(...)")
  local count = string.unpack(">I5", host.random(5))
  return setmetatable({ count = count, uuid_format = uuid_format, token_start = host.random(10) }, Ids)
end

---@return string uuid
function Ids:uuid()
  self.count = self.count + 1
  return self.uuid_format:format(self.count)
end

---@return string token 16 bytes. Those of one process sort by age.
function Ids:token()
  self.count = self.count + 1
  return string.pack(">c10I6", self.token_start, self.count)
end

return Ids
