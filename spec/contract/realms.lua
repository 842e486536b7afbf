-- Runs one spec body against the real servers and against the in-memory ones, through nothing but a host's sockets.

local Condition = require "moonpost.async.condition"
local World = require "moonpost.testing.world"
local native = require "moonpost.native"
local support = require "spec.support"
local task = require "moonpost.async.task"

local REPLY_SECONDS = 30

local Peer = {}
Peer.__index = Peer

-- A socket on the running task's loop, whose `event` waits.
local function connect(protocol, url)
  local loop, parts = task.current().loop, assert(native.parse_url(url))
  local self = setmetatable({ news = Condition.new() }, Peer)
  local id = loop:watch(function()
    self.news:notify_all()
  end)
  self.socket = loop.host[protocol].connect(id, { host = parts.host, port = parts.port })
  support.cleanup(function()
    self.socket:close()
    loop:unwatch(id)
  end)
  return self
end

function Peer:event()
  local event
  assert(
    self.news:await(function()
      event = { self.socket:next() }
      return event[1]
    end, REPLY_SECONDS),
    "no event came"
  )
  return event
end

local realms = { connect = connect }

function realms.real(body)
  return body(function(protocol)
    return connect(protocol, support.servers[protocol .. "_url"]())
  end)
end

-- The same on the broker that has the management API. The body also gets `policy(prefix, definition, options)`.
function realms.managed(body)
  return body(function(protocol)
    return connect(protocol, support.servers.managed().url)
  end, support.management.policy)
end

function realms.memory(body)
  local world, outcome = World.new(), nil
  local urls = { amqp = world:broker().url, redis = world:redis().url }
  local function policy(prefix, definition, options)
    local all = { name = support.name(), pattern = "^" .. prefix, operator = (options or {}).operator }
    for key, value in pairs(definition) do
      all[key] = value
    end
    world:broker():policy(all)
  end
  world:machine().loop:spawn(function()
    outcome = table.pack(pcall(body, function(protocol)
      return connect(protocol, urls[protocol])
    end, policy))
  end)
  assert(world:advance(3600, function()
    return outcome
  end))
  if not outcome[1] then
    error(outcome[2], 0)
  end
  assert(not world.lacking[1], world.lacking[1])
  return outcome[2]
end

-- Gives an `it` that defines each spec once for each realm. The body gets `connect(protocol)`.
function realms.both(it, real)
  return function(name, body)
    for _, realm in ipairs { real or "real", "memory" } do
      it(("%s (%s)"):format(name, realm), function()
        realms[realm](body)
      end)
    end
  end
end

return realms
