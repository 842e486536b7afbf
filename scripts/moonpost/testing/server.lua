-- What the in-memory servers have in common: an address, connections, and being up or down.

---@class moonpost.testing.Server
---@field world moonpost.testing.World
---@field protocol "amqp"|"redis"
---@field address moonpost.Address
---@field url string
---@field running boolean
---@field links moonpost.testing.Link[]
---@field accept fun(self: moonpost.testing.Server, link: moonpost.testing.Link): moonpost.testing.Session
---@field forget fun(self: moonpost.testing.Server) Drops what a restart loses.
local Server = {}
Server.__index = Server

---Makes a server listen.
---@param world moonpost.testing.World
---@param protocol "amqp"|"redis"
---@param host string
---@param port integer
function Server:listen(world, protocol, host, port)
  self.world, self.protocol, self.address = world, protocol, { host = host, port = port }
  self.url, self.running, self.links = ("%s://%s:%d"):format(protocol, host, port), true, {}
  world.servers[host .. ":" .. port] = self
end

---Closes every connection and refuses new ones. Durable data stays.
function Server:down()
  self.running = false
  while self.links[1] do
    self.links[1]:hang_up()
  end
  self:forget()
  self.world:touch()
end

function Server:up()
  self.running = true
  self.world:touch()
end

return Server
