-- Finds the Redis server that holds a key: the only one, the primary that sentinels name, or a cluster's node.

local Condition = require "moonpost.async.condition"
local Connection = require "moonpost.clients.redis.connection"
local endpoints = require "moonpost.clients.endpoints"
local errors = require "moonpost.errors"

local ASK_SECONDS, SENTINEL_POLL = 5, 1

---@class moonpost.RedisNode
---@field endpoint? moonpost.Endpoint Absent for the home node, which is whichever of the seeds answers.
---@field connection? moonpost.RedisConnection
---@field opening? moonpost.Condition
---@field err? moonpost.Error

---@class moonpost.RedisNodes
---@field cluster boolean
---@field home moonpost.RedisNode
---@field private loop moonpost.Loop
---@field private seeds moonpost.Endpoint[]
---@field private turn integer The seed to try first.
---@field private by_label table<string, moonpost.RedisNode>
---@field private slots table<integer, moonpost.RedisNode>
---@field private closed? boolean
local Nodes = {}
Nodes.__index = Nodes

---@param key string
---@return integer slot
local function slot_of(key)
  local tag = key:match "^[^{]*{([^}]+)}" or key
  local crc = 0
  for index = 1, #tag do
    crc = crc ~ (tag:byte(index) << 8)
    for _ = 1, 8 do
      crc = (crc << 1) ~ (crc & 0x8000 ~= 0 and 0x11021 or 0)
    end
  end
  return crc & 16383
end

---@param model moonpost.Endpoint
---@param host string
---@param port integer
---@return moonpost.Endpoint
local function beside(model, host, port)
  local endpoint = { host = host, port = port, tls = model.tls, database = model.database }
  endpoint.user, endpoint.password = model.user, model.password
  return endpoint
end

---@param loop moonpost.Loop
---@param seeds moonpost.Endpoint[]
---@return moonpost.RedisNodes
function Nodes.new(loop, seeds)
  local own = table.move(seeds, 1, #seeds, 1, {})
  return setmetatable(
    { loop = loop, seeds = own, turn = 1, home = {}, by_label = {}, slots = {}, cluster = false },
    Nodes
  )
end

---@private
---@param seed moonpost.Endpoint
---@return moonpost.Endpoint? primary
---@return moonpost.Error?
function Nodes:ask_sentinel(seed)
  local first = self.seeds[1]
  local address = { host = seed.host, port = seed.port, tls = seed.tls and first.tls }
  address.user, address.password = first.sentinel_user, first.sentinel_password
  local sentinel, err = Connection.open(self.loop, address)
  if not sentinel then
    return nil, err
  end
  local reply
  reply, err = sentinel:call({ "SENTINEL", "get-master-addr-by-name", first.sentinel }, ASK_SECONDS)
  sentinel:close()
  if not reply then
    local reason = err and err.message or "it knows no primary of that name"
    return nil,
      errors.new("unavailable", ("sentinel %s cannot name %s: %s"):format(sentinel.label, first.sentinel, reason))
  end
  return beside(first, reply[1], math.tointeger(tonumber(reply[2])) or 0)
end

---A replaced primary takes writes until it is told, and they are then lost; so leave it as soon as a sentinel has.
---@private
---@param connection moonpost.RedisConnection
function Nodes:follow_sentinels(connection)
  local idle, index = Condition.new(), self.turn
  while not idle:wait(SENTINEL_POLL, true) and not connection.closed do
    local primary = self:ask_sentinel(self.seeds[index])
    if not primary then
      index = index % #self.seeds + 1
    elseif endpoints.label(primary) ~= connection.label then
      self.turn = index
      connection:close "the sentinels have named another primary"
    end
  end
end

---@param host string
---@param port integer
---@return moonpost.RedisNode
function Nodes:at(host, port)
  local endpoint = beside(self.seeds[1], host ~= "" and host or self.seeds[self.turn].host, port)
  local label = endpoints.label(endpoint)
  if not self.by_label[label] then
    self.by_label[label] = { endpoint = endpoint }
    self.seeds[#self.seeds + 1] = endpoint
  end
  return self.by_label[label]
end

---Learns whether this is a cluster, and which other nodes can be asked when this one is gone.
---@private
---@param connection moonpost.RedisConnection
function Nodes:survey(connection)
  local info = connection:call({ "INFO", "cluster" }, ASK_SECONDS)
  if type(info) == "string" and info:find("cluster_enabled:1", 1, true) then
    self.cluster = true
    for _, range in ipairs(connection:call({ "CLUSTER", "SLOTS" }, ASK_SECONDS) or {}) do
      for index = 3, #range do
        self:at(range[index][1] or "", range[index][2])
      end
    end
  end
end

---A new connection, which the caller owns.
---@param node moonpost.RedisNode
---@return moonpost.RedisConnection?
---@return moonpost.Error?
function Nodes:connect(node)
  if node.endpoint then
    return Connection.open(self.loop, node.endpoint)
  end
  local connection, endpoint, err, gravest
  for _ = 1, #self.seeds do
    endpoint = self.seeds[self.turn]
    if self.seeds[1].sentinel then
      endpoint, err = self:ask_sentinel(endpoint)
    end
    if endpoint then
      connection, err = Connection.open(self.loop, endpoint)
    end
    if connection then
      self:survey(connection)
      return connection
    end
    gravest = endpoints.graver(gravest, err)
    self:pass_over()
  end
  return nil, gravest
end

---Makes the next seed the first to be tried.
function Nodes:pass_over()
  self.turn = self.turn % #self.seeds + 1
end

---@private
---@param node moonpost.RedisNode
function Nodes:open(node)
  local opening = node.opening --[[@as moonpost.Condition]]
  node.connection, node.err = self:connect(node)
  node.opening = nil
  if node.connection and self.closed then
    node.connection:close()
  elseif node.connection and self.seeds[1].sentinel then
    self.loop:spawn(self.follow_sentinels, self, node.connection)
  end
  opening:notify_all()
end

---The node's shared connection. A task of its own opens it, since the caller may be stopped while it waits.
---@param node moonpost.RedisNode
---@param seconds number
---@return moonpost.RedisConnection?
---@return moonpost.Error?
function Nodes:connection(node, seconds)
  if node.connection and not node.connection.closed then
    return node.connection
  end
  if not node.opening then
    node.opening = Condition.new()
    self.loop:spawn(self.open, self, node)
  end
  if not node.opening:wait(seconds) then
    return nil, node.err or errors.new("unavailable", "Redis is unavailable: no connection in time")
  end
  return node.connection, node.err
end

---@param key any
---@return moonpost.RedisNode
function Nodes:of(key)
  return self.cluster and type(key) == "string" and self.slots[slot_of(key)] or self.home
end

---@param slot integer
---@param node moonpost.RedisNode
function Nodes:assign(slot, node)
  self.cluster, self.slots[slot] = true, node
end

---Stops trusting a node that failed. The home node will say who has its slots now.
---@param node moonpost.RedisNode
function Nodes:doubt(node)
  for slot, holder in pairs(self.slots) do
    if holder == node then
      self.slots[slot] = nil
    end
  end
end

function Nodes:close()
  self.closed = true
  self.by_label.home = self.home
  for _, node in pairs(self.by_label) do
    if node.connection then
      node.connection:close()
    end
  end
end

return Nodes
