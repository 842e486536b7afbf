-- Message ids and tokens. Each is a random start of this process's own plus a count, so neither host names nor
-- clocks can make two collide.

local hex = require("moonpost.native").hex

local DIGITS = {}
for byte = 0, 255 do
  DIGITS[byte] = hex(string.char(byte))
end

---@class moonpost.Ids
---@field private count integer
---@field private uuid_format string
---@field private stem? string The UUIDs of one stretch of 256 counts, but for their last two digits.
---@field private stretch? integer
---@field private token_start string
local Ids = {}
Ids.__index = Ids

---@param host moonpost.Host
---@return moonpost.Ids
function Ids.new(host)
  local digits = hex(host.random(9))
  local uuid_format = ("%s-%s-4%s-8%s-%%010x"):format(digits:match "^(........)(....)(...)(...)")
  local count = string.unpack(">I5", host.random(5))
  return setmetatable({ count = count, uuid_format = uuid_format, token_start = host.random(10) }, Ids)
end

---@return string uuid
function Ids:uuid()
  local count = self.count + 1
  self.count = count
  if self.stretch ~= count >> 8 then
    self.stretch, self.stem = count >> 8, self.uuid_format:format(count >> 8)
  end
  return self.stem .. DIGITS[count & 255]
end

---@return string token 16 bytes. Those of one process sort by age.
function Ids:token()
  self.count = self.count + 1
  return string.pack(">c10I6", self.token_start, self.count)
end

return Ids
