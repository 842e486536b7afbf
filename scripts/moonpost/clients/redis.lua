-- Redis commands that wait out an outage: reconnect, follow a cluster's redirects, and try again until a deadline.

local Link = require "moonpost.clients.link"
local Nodes = require "moonpost.clients.redis.nodes"
local errors = require "moonpost.errors"

local TRY_SECONDS, REPLICA_MILLISECONDS, MAX_REDIRECTS, SPARE_CONNECTIONS = 60, 1000, 5, 8

-- Error replies that speak of the server's state and not of the command, which has then changed nothing.
-- Older servers put the word in the middle of a script's error.
local OUTAGES =
  { "LOADING", "READONLY", "OOM", "BUSY", "MASTERDOWN", "CLUSTERDOWN", "TRYAGAIN", "MISCONF", "NOREPLICAS" }

---@class moonpost.RedisRequest
---@field command (string|number)[]
---@field key? any Chooses the node of a cluster.
---@field deadline? number Without one, the call goes on until it has an answer.
---@field once? boolean Gives up at the first sign of an outage.
---@field repeatable? boolean May be sent again after a lost reply.
---@field source? string The script to load when the server lacks it.
---@field durable? boolean Counts only once the configured replicas have it.
---@field blocking? boolean Needs a connection to itself.

---@class moonpost.Redis
---@field link moonpost.Link
---@field nodes moonpost.RedisNodes
---@field replicas integer
---@field private loop moonpost.Loop
---@field private spare table<moonpost.RedisNode, moonpost.RedisConnection[]>
---@field package failing integer Calls that have met an outage, and are still trying.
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

---@param message string
---@return string? word
local function outage_word(message)
  for _, word in ipairs(OUTAGES) do
    if message:find("^" .. word .. " ") or message:find("^ERR Error running script.*%-" .. word .. " ") then
      return word
    end
  end
end

---Lends a connection to one blocking command. If the caller is stopped, closing it withdraws the command.
---@private
---@param node moonpost.RedisNode
---@param request moonpost.RedisRequest
---@param seconds number
---@return any reply
---@return moonpost.Error?
function Redis:try_alone(node, request, seconds)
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
      if answered and #spare < SPARE_CONNECTIONS then
        spare[#spare + 1] = connection
      else
        connection:close()
      end
    end,
  })
  connection.blocking = true
  local reply, err = connection:call(request.command, seconds)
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
  local seconds = request.deadline and math.max(0.001, request.deadline - self.loop.now()) or TRY_SECONDS
  if request.blocking then
    return self:try_alone(node, request, seconds)
  end
  local connection, err = self.nodes:connection(node, seconds)
  if not connection then
    return nil, err
  elseif asking then
    connection:post { "ASKING" }
  end
  local reply
  reply, err = connection:call(request.command, seconds)
  if err and request.source and err.message:find "^NOSCRIPT" then
    reply, err = connection:call({ "SCRIPT", "LOAD", request.source }, seconds)
    if reply then
      reply, err = connection:call(request.command, seconds)
    end
  end
  if err and err.code == "redis" then
    local word = outage_word(err.message)
    if word == "READONLY" and not connection.closed then
      self.nodes:pass_over()
      connection:close "it has become a replica"
    end
    if word then
      err = errors.new("unavailable", ("Redis at %s is unavailable: %s"):format(connection.label, err.message))
    end
  elseif not err and request.durable and self.replicas > 0 then
    -- WAIT covers this connection's last write, and a repeated script may have made none.
    connection:post { "SET", request.key .. "fence", "", "PX", REPLICA_MILLISECONDS }
    local count, failure = connection:call({ "WAIT", self.replicas, REPLICA_MILLISECONDS }, seconds)
    if (count or 0) < self.replicas then
      local message = "Redis at %s is unavailable: a write reached fewer than %d replicas%s"
      message = message:format(connection.label, self.replicas, failure and " (" .. failure.message .. ")" or "")
      return nil, errors.new("unavailable", message, { uncertain = true })
    end
  end
  return reply, err
end

-- Counts a call as failing until it ends, also if its caller is stopped.
local Failing = {
  __close = function(self)
    self.redis.failing = self.redis.failing - self.count
  end,
}

---@param request moonpost.RedisRequest
---@return any reply False for a nil reply.
---@return moonpost.Error? err Of code "redis" for an error reply; else the outage that outlasted the deadline.
function Redis:call(request)
  local nodes, link = self.nodes, self.link
  local node, asking, failures, redirects, uncertain = nodes:of(request.key), false, 0, 0, nil
  local failing <close> = setmetatable({ redis = self, count = 0 }, Failing)
  while true do
    local reply, err = self:try(node, request, asking)
    local redirect, slot, host, port = (err and err.message or ""):match "^(%u+) (%d+) (.*):(%d+)$"
    if not err or (err.code == "redis" and not redirect) then
      -- A Redis that is full, or lacks a replica or a node, answers some calls; that does not end the outage.
      if self.failing == failing.count then
        link:recover()
      elseif failures > 0 then
        link:hurry()
      end
      return reply, err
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
        return nil, errors.new(err.code, err.message, { uncertain = uncertain })
      end
      node, asking, redirects = nodes:of(request.key), false, 0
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
