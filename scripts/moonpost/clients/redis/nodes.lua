-- Finds the Redis server that holds a key: the only one, the primary that sentinels name, or a cluster's node.

local Condition = require "moonpost.async.condition"
local Connection = require "moonpost.clients.redis.connection"
local endpoints = require "moonpost.clients.endpoints"
local errors = require "moonpost.errors"
local refusals = require "moonpost.clients.redis.refusals"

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

---Learns whether this is a cluster, and which other nodes can be asked when this one is gone. What the user's ACL
---does not let us ask is taken to be in order.
---@private
---@param connection moonpost.RedisConnection
---@return moonpost.Error? unfit Why this server cannot be the home node.
function Nodes:survey(connection)
  local info, err = connection:call({ "INFO" }, ASK_SECONDS)
  local replica = info and info:find("\nrole:slave", 1, true) and true or nil
  local reason = replica and "it is a replica"
  if info and info:find("\ncluster_enabled:1", 1, true) then
    local ranges
    self.cluster, ranges, err = true, connection:call({ "CLUSTER", "SLOTS" }, ASK_SECONDS)
    reason = ranges and not ranges[1] and "it is no member of a working cluster" or reason
    for _, range in ipairs(ranges or {}) do
      for index = 3, #range do
        self:at(range[index][1] or "", range[index][2])
      end
    end
  end
  if err and err.code ~= "redis" then
    return errors.new("unavailable", err.message)
  end
  reason = err and refusals.state(err) and err.message or reason
  local message = reason and ("Redis at %s is unavailable: %s"):format(connection.label, reason)
  return message and errors.new("unavailable", message, { replica = replica }) or nil
end

---@param seconds number
---@return moonpost.RedisNode[] primaries The home node alone, unless it lists those of a cluster.
function Nodes:primaries(seconds)
  local connection = self:connection(self.home, seconds)
  local ranges = connection and self.cluster and connection:call({ "CLUSTER", "SLOTS" }, seconds)
  local primaries, seen = {}, {}
  for _, range in ipairs(ranges or {}) do
    local node = self:at(range[3][1] or "", range[3][2])
    primaries[#primaries + 1], seen[node] = not seen[node] and node or nil, true
  end
  return primaries[1] and primaries or { self.home }
end

---A new connection, which the caller owns.
---@param node moonpost.RedisNode
---@return moonpost.RedisConnection?
---@return moonpost.Error?
function Nodes:connect(node)
  if node.endpoint then
    return Connection.open(self.loop, node.endpoint)
  end
  local gravest
  -- A survey adds the nodes that it learns of to the seeds, and those are tried too.
  local tried = {}
  while not tried[self.turn] do
    local turn = self.turn
    tried[turn] = true
    ---@type moonpost.Endpoint?, moonpost.RedisConnection?, moonpost.Error?
    local endpoint, connection, err = self.seeds[turn], nil, nil
    if self.seeds[1].sentinel then
      endpoint, err = self:ask_sentinel(self.seeds[turn])
    end
    if endpoint then
      connection, err = Connection.open(self.loop, endpoint)
    end
    if connection then
      err = self:survey(connection)
      if not err then
        connection.turn = turn
        return connection
      end
      connection:close()
    end
    -- That a replica is one says less than why its primary does not answer.
    gravest = err and err.replica and gravest or endpoints.graver(gravest, err)
    self.turn = turn % #self.seeds + 1
  end
  return nil, gravest
end

---Gives up a connection to a server that cannot serve. If it led to a seed, the next one is the first to be tried.
---@param connection moonpost.RedisConnection
---@param reason string
function Nodes:leave(connection, reason)
  if connection.turn == self.turn then
    self.turn = self.turn % #self.seeds + 1
  end
  connection:retire(reason)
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
---@param seconds? number
---@return moonpost.RedisConnection?
---@return moonpost.Error?
function Nodes:connection(node, seconds)
  if node.connection and not (node.connection.closed or node.connection.retired) then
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
