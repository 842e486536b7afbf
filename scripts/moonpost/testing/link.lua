-- One connection between a machine and a server. It keeps the order in each direction, however it is delayed.

local Queue = require "moonpost.async.queue"
local list = require "moonpost.testing.list"

local OPEN, CLOSE = { "open" }, { "close" }
local HEARTBEAT_BYTES = 8

---A server's end of a link.
---@class moonpost.testing.Session
---@field heartbeat? number The agreed interval in seconds, if the protocol has one.
---@field receive fun(self: moonpost.testing.Session, request: table)
---@field close fun(self: moonpost.testing.Session)

---What is on its way in one direction.
---@class moonpost.testing.Stage
---@field link moonpost.testing.Link
---@field arrive fun(link: moonpost.testing.Link, item: table)
---@field [integer] { at: number, item: table }

---@class moonpost.testing.Link
---@field machine moonpost.testing.Machine
---@field protocol "amqp"|"redis"
---@field address string "host:port".
---@field silent boolean
---@field server? moonpost.testing.Server
---@field session? moonpost.testing.Session
---@field private world moonpost.testing.World
---@field private id integer
---@field private up moonpost.testing.Stage
---@field private down moonpost.testing.Stage
---@field private buffer table[] Requests that the machine has not flushed.
---@field private events moonpost.Queue
---@field private received integer
---@field private beat_at number
---@field private ended boolean The machine gets no further event.
---@field private severed boolean The server gets no further request.
---@field private pulse? moonpost.Timer
local Link = {}
Link.__index = Link

---@param lane moonpost.testing.Stage
local function pump(lane)
  local link = lane.link
  while lane[1] and not link.silent and lane[1].at <= link.machine.world.now do
    lane.arrive(link, table.remove(lane, 1).item)
  end
end

---@private
---@param lane moonpost.testing.Stage
---@param item table
function Link:carry(lane, item)
  local world = self.world
  local delay = world.transit and world.transit(self, item, lane == self.up) or 0
  if delay == 0 and not lane[1] and not self.silent then
    return lane.arrive(self, item)
  end
  lane[#lane + 1] = { at = world.now + delay, item = item }
  world.crossings:add(world.now + delay, pump, lane)
end

---Ends the server's side.
---@private
function Link:release()
  local session = self.session
  self.severed, self.session = true, nil
  if session then
    list.remove(self.server.links, self)
    self:watch_pulse()
    session:close()
  end
end

---@private
---@param request table
function Link:reach_server(request)
  if self.severed then
    return
  elseif request == CLOSE then
    self:release()
  elseif request ~= OPEN then
    self.session:receive(request)
  else
    local server = self.world.servers[self.address]
    if server and server.running and server.protocol == self.protocol then
      self.server, server.links[#server.links + 1] = server, self
      self.session = server:accept(self)
    else
      self:hang_up "Connection refused"
    end
  end
end

---@private
---@param event table
function Link:reach_machine(event)
  if not self.ended then
    self.ended = event[1] == "closed"
    self.received = self.received + 1
    self.events:push(event)
    self.machine:signal(self.id)
  end
end

---@param machine moonpost.testing.Machine
---@param id integer
---@param address moonpost.Address
---@param protocol "amqp"|"redis"
---@return moonpost.testing.Link
function Link.open(machine, id, address, protocol)
  local self = setmetatable({
    machine = machine,
    protocol = protocol,
    address = address.host .. ":" .. address.port,
    silent = false,
    world = machine.world,
    id = id,
    buffer = {},
    events = Queue.new(),
    received = 0,
    beat_at = machine.world.now,
    ended = not machine.alive,
    severed = false,
  }, Link)
  self.up = { link = self, arrive = Link.reach_server }
  self.down = { link = self, arrive = Link.reach_machine }
  machine.links[#machine.links + 1] = self
  self:write(OPEN)
  return self
end

---From the machine.
---@param request table
function Link:write(request)
  if self.ended then
    return
  end
  local buffer = self.buffer
  if not buffer[1] then
    self.machine:flush_later(self)
  end
  buffer[#buffer + 1] = request
end

function Link:flush()
  local buffer = self.buffer
  self.buffer = {}
  for index = 1, #buffer do
    -- A transit hook may kill the machine half-way through.
    if self.machine.alive then
      self:carry(self.up, buffer[index])
    end
  end
end

---@return any ... The next event, or nothing.
function Link:read()
  local event = self.events:pop()
  if event then
    return table.unpack(event)
  end
end

---Counts that move as the real ones do, although they are not of real bytes.
---@return integer received
---@return integer unsent
function Link:traffic()
  local interval, now = self.session and self.session.heartbeat, self.world.now
  if interval and not self.silent and now - self.beat_at >= interval / 2 then
    self.received, self.beat_at = self.received + HEARTBEAT_BYTES, now
  end
  return self.received, #self.buffer
end

---The machine lets go without flushing. What it has sent still arrives.
function Link:abandon()
  if list.find(self.machine.links, self) then
    list.remove(self.machine.links, self)
    self.ended, self.buffer, self.events = true, {}, Queue.new()
    -- Queued, since the caller may be a hook in the middle of the server's work.
    self.up[#self.up + 1] = { at = self.world.now, item = CLOSE }
    self.world.crossings:add(self.world.now, pump, self.up)
  end
end

---From the server.
---@param event table What the socket's `next` will return.
function Link:emit(event)
  if not self.severed then
    self:carry(self.down, event)
  end
end

---The server closes the connection. What it has sent still arrives.
---@param reason? string
function Link:hang_up(reason)
  self:emit { "closed", reason or "closed by the server" }
  self:release()
end

---Breaks the connection, and loses all that is on its way.
function Link:cut()
  self:reach_machine { "closed", "Connection reset by peer" }
  self.severed = true
  self.world:after(0, Link.release, self)
end

---Holds all traffic, and tells neither side.
function Link:silence()
  self.silent = true
  self:watch_pulse()
  self.world:touch()
end

---Ends a silence.
function Link:restore()
  self.silent = false
  self:watch_pulse()
  self.world:after(0, pump, self.up)
  self.world:after(0, pump, self.down)
end

---A server gives up on a client that it has not heard for two heartbeats. Heartbeats are polls, which the world may
---skip, so this goes by the causes of silence and not by counting them.
function Link:watch_pulse()
  local interval = self.session and self.session.heartbeat
  if interval and (self.silent or self.machine.paused) then
    self.pulse = self.pulse or self.world:after(2 * interval, Link.hang_up, self)
  elseif self.pulse then
    self.pulse:cancel()
    self.pulse = nil
  end
end

return Link
