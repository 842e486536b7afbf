-- Redis commands that wait out an outage: reconnect, follow a cluster's redirects, and try again until a deadline.

local Link = require "moonpost.clients.link"
local Nodes = require "moonpost.clients.redis.nodes"
local errors = require "moonpost.errors"
local refusals = require "moonpost.clients.redis.refusals"

local REPLICA_MILLISECONDS, MAX_REDIRECTS, SPARE_CONNECTIONS, LARGE_TRIES = 1000, 5, 8, 3

-- A larger command gets a connection to itself: others would wait behind its upload, or be cut off along with it.
local SHARED_BYTES = 1024 * 1024

-- States in which another of the servers that we know may well serve.
local PASSED_OVER = { READONLY = true, MASTERDOWN = true, CLUSTERDOWN = true }

---@class moonpost.RedisRequest
---@field command (string|number)[]
---@field key? any Chooses the node of a cluster.
---@field node? moonpost.RedisNode In place of `key`.
---@field deadline? number Without one, the call goes on until it has an answer.
---@field once? boolean Gives up at the first sign of an outage.
---@field repeatable? boolean May be sent again after a lost reply.
---@field source? string The script to load when the server lacks it.
---@field script_keys? string[] The command runs a user's script, on these keys.
---@field durable? boolean Counts only once the configured replicas have it.
---@field blocking? boolean Needs a connection to itself.

---@class moonpost.Redis
---@field link moonpost.Link
---@field nodes moonpost.RedisNodes
---@field replicas integer
---@field private loop moonpost.Loop
---@field private spare table<moonpost.RedisNode, moonpost.RedisConnection[]>
---@field package failing integer Calls that have met an outage, and are still trying.
---@field private refusal? string The words with which a server last told of its state.
---@field private closed? boolean
local Redis = {}
Redis.__index = Redis

---@param loop moonpost.Loop
---@param log moonpost.Log
---@param seeds moonpost.Endpoint[]
---@param name string
---@return moonpost.Redis
function Redis.new(loop, log, seeds, name)
  return setmetatable({
    loop = loop,
    link = Link.new(loop, log, name),
    nodes = Nodes.new(loop, seeds),
    replicas = seeds[1].replicas or 0,
    spare = {},
    failing = 0,
  }, Redis)
end

---Runs a request on a connection. An error that is about the server's state comes back with that `state`.
---@private
---@param connection moonpost.RedisConnection
---@param request moonpost.RedisRequest
---@param asking boolean
---@param seconds? number
---@param most? integer A command of more bytes is not sent, and then both results are nil.
---@return any reply
---@return moonpost.Error?
function Redis:exchange(connection, request, asking, seconds, most)
  if asking then
    connection:post { "ASKING" }
  end
  local reply, err = connection:call(request.command, seconds, most)
  if err and request.source and err.message:find "^NOSCRIPT" then
    reply, err = connection:call({ "SCRIPT", "LOAD", request.source }, seconds)
    if reply then
      reply, err = connection:call(request.command, seconds)
    end
  end
  if err then
    err.state = refusals.state(err)
    -- Words that the server has used need no second look, which would miss a state that has just ended.
    local known = self.refusal and err.message:sub(1, #self.refusal) == self.refusal
    if err.state and request.script_keys and not known then
      local refusal = refusals.confirm(connection, request.script_keys, err)
      if not refusal then
        err.state = nil
      elseif refusal.code == "redis" then
        refusal.state, err = err.state, refusal
      else
        return nil, errors.new("unavailable", refusal.message, { uncertain = true })
      end
    end
    self.refusal = err.state and not known and err.message or self.refusal
  elseif reply ~= nil and request.durable and self.replicas > 0 then
    -- WAIT covers this connection's last write, and a repeated script may have made none.
    connection:post { "SET", request.key .. "fence", "", "PX", REPLICA_MILLISECONDS }
    local count, failure = connection:call({ "WAIT", self.replicas, REPLICA_MILLISECONDS }, seconds)
    if (count or 0) < self.replicas then
      local message = "Redis at %s is unavailable: a write reached fewer than %d replicas%s"
      message = message:format(connection.label, self.replicas, failure and " (" .. failure.message .. ")" or "")
      return nil, errors.new("unavailable", message, { uncertain = true })
    end
  end
  if err and err.state then
    err.server = connection.label
    if PASSED_OVER[err.state] then
      self.nodes:leave(connection, err.message)
    end
  end
  return reply, err
end

---Lends a connection to one command. If the caller is stopped, closing it withdraws the command.
---@private
---@param node moonpost.RedisNode
---@param request moonpost.RedisRequest
---@param asking boolean
---@param seconds? number
---@return any reply
---@return moonpost.Error?
function Redis:try_alone(node, request, asking, seconds)
  self.spare[node] = self.spare[node] or {}
  local spare = self.spare[node]
  local connection = table.remove(spare)
  while connection and connection.closed do
    connection = table.remove(spare)
  end
  if not connection then
    local err
    connection, err = self.nodes:connection({ endpoint = node.endpoint }, seconds)
    if not connection then
      return nil, err
    end
  end
  local answered = false
  local _ <close> = setmetatable({}, {
    __close = function()
      if answered and #spare < SPARE_CONNECTIONS and not self.closed then
        spare[#spare + 1] = connection
      else
        connection:close()
      end
    end,
  })
  connection.blocking = request.blocking
  if request.source then
    connection:post { "SCRIPT", "LOAD", request.source } -- Or the upload might have to be made twice.
  end
  -- An upload takes as long as the link needs; only silence ends it.
  local reply, err = self:exchange(connection, request, asking, request.blocking and seconds or nil)
  answered = not err or err.code == "redis"
  return reply, err
end

---@private
---@param node moonpost.RedisNode
---@param request moonpost.RedisRequest
---@param asking boolean
---@return any reply
---@return moonpost.Error?
function Redis:try(node, request, asking)
  local seconds = request.deadline and math.max(0.001, request.deadline - self.loop.now())
  if request.blocking then
    return self:try_alone(node, request, asking, seconds)
  end
  local shared, err = self.nodes:connection(node, seconds)
  if not shared then
    return nil, err
  end
  local reply
  reply, err = self:exchange(shared, request, asking, seconds, not asking and SHARED_BYTES or nil)
  if reply ~= nil or err then
    return reply, err
  end
  local too_large = refusals.foresee(shared, request.command)
  for _ = 1, too_large and 0 or LARGE_TRIES do
    reply, err = self:try_alone(node, request, false, seconds)
    too_large = err and refusals.suspect_size(shared, request.command, err)
    if not too_large or (err and err.uncertain and not request.repeatable) then
      return reply, err
    end
  end
  return nil, too_large
end

-- Counts a call as failing until it ends, also if its caller is stopped.
local Failing = {
  __close = function(self)
    self.redis.failing = self.redis.failing - self.count
  end,
}

---@param request moonpost.RedisRequest
---@return any reply False for a nil reply.
---@return moonpost.Error? err Of code "redis" for an error reply, or "too_large"; else the outage that outlasted the deadline.
function Redis:call(request)
  local nodes, link = self.nodes, self.link
  local node, asking, failures, redirects, uncertain = request.node or nodes:of(request.key), false, 0, 0, nil
  local failing <close> = setmetatable({ redis = self, count = 0 }, Failing)
  while true do
    local reply, err = self:try(node, request, asking)
    if not err or (err.code == "redis" and not err.state) or err.code == "too_large" then
      -- A Redis that is full, or lacks a replica or a node, answers some calls; that does not end the outage.
      if self.failing == failing.count then
        link:recover()
      elseif failures > 0 then
        link:hurry()
      end
      return reply, err
    end
    local redirect, slot, host, port
    if err.state == "MOVED" or err.state == "ASK" then
      redirect, slot, host, port = err.message:match "^(%u+) (%d+) (.*):(%d+)$"
    end
    -- A script must not follow ASK: while a slot moves, neither node holds all the keys that it uses.
    if redirect and redirects < MAX_REDIRECTS and (redirect == "MOVED" or not request.source) then
      node, asking, redirects = nodes:at(host, math.tointeger(tonumber(port)) or 0), redirect == "ASK", redirects + 1
      if not asking then
        nodes:assign(math.tointeger(tonumber(slot)) or 0, node)
      end
    else
      if redirect then
        err = errors.new("unavailable", "Redis Cluster is moving slot " .. slot)
      elseif err.state then
        err = errors.new("unavailable", ("Redis at %s is unavailable: %s"):format(err.server, err.message))
      end
      uncertain = uncertain or err.uncertain
      if not self.closed then
        link:fail(err)
      end
      nodes:doubt(node)
      failures = failures + 1
      if failures == 1 and not request.blocking then
        failing.count, self.failing = 1, self.failing + 1
      end
      local final = request.once
        or (uncertain and not request.repeatable)
        or (request.deadline and err.code == "refused")
      if not final then
        link:back_off(failures, request.deadline)
      end
      if final or self.loop.now() >= (request.deadline or math.huge) then
        return nil, errors.new(err.code, err.message, { uncertain = uncertain, replica = err.replica })
      end
      node, asking, redirects = request.node or nodes:of(request.key), false, 0
    end
  end
end

function Redis:close()
  self.closed = true
  self.nodes:close()
  for _, spare in pairs(self.spare) do
    for _, connection in ipairs(spare) do
      connection:close()
    end
  end
end

return Redis
