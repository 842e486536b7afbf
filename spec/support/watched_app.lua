-- An app whose consumers count their runs and commits in Redis, and a tap that sees every publish to its exchange.

local assert = require "luassert"
local support = require "spec.support"

local Watched = {}
Watched.__index = Watched

-- For app.lua: `counting(name, options)` is a consumer of every message on the exchange.
local PRELUDE = [[
local moonpost = require "moonpost"
local function counting(name, options)
  options = options or {}
  local during = options.during
  options.during, options.exchange, options.bind = nil, EXCHANGE, "#"
  function options.handler(msg)
    moonpost.redis.call("HINCRBY", "$APP:runs:" .. name, msg.id, 1)
    if during then during(msg) end
    msg:write("HINCRBY", "$APP:commits:" .. name, msg.id, 1)
  end
  return options
end
]]

function Watched:define(fields)
  local source = ("local EXCHANGE = %q\n%sreturn { name = '$APP', %s }"):format(self.exchange, PRELUDE, fields)
  self.app:write("app.lua", source)
end

-- How often a consumer has run, or committed, each id.
function Watched:counts(what, consumer)
  local reply, counts = self.redis("HGETALL", ("%s:%s:%s"):format(self.app.name, what, consumer)), {}
  for index = 1, #reply, 2 do
    counts[reply[index]] = tonumber(reply[index + 1])
  end
  return counts
end

-- Waits until a consumer has committed exactly these ids, once each.
function Watched:await_commits(consumer, ids)
  local expected = {}
  for _, id in ipairs(ids) do
    expected[tostring(id)] = 1
  end
  support.eventually(function()
    assert.same(expected, self:counts("commits", consumer))
  end, "the commits of " .. consumer)
  return expected
end

function Watched:queue(name)
  return self.app.name .. "." .. name
end

function Watched:depth(name)
  return (self.amqp:depth(self:queue(name)))
end

function Watched:await_depth(name, depth)
  support.eventually(function()
    assert.equal(depth, self:depth(name))
  end, "the depth of " .. name)
end

function Watched:purge(name)
  return self.amqp:call("queue.purge", { queue = self:queue(name) }).message_count
end

function Watched:failed(status)
  return self.app:json("failed", "list", "--json", "--status", status or "failed")
end

-- `fields` is the inside of app.lua's table, where EXCHANGE names the exchange: its own, unless one is given.
return function(fields, env, exchange)
  local app = support.app({}, env)
  local self = setmetatable({ app = app, exchange = exchange or app.name, amqp = support.amqp() }, Watched)
  self.redis = support.redis(env and env.MOONPOST_REDIS_URL or nil)
  self:define(fields)
  self.amqp:call("exchange.declare", { exchange = self.exchange, type = "topic", durable = true })
  self.amqp:call("queue.declare", { queue = self:queue "tap", exclusive = true })
  self.amqp:call("queue.bind", { queue = self:queue "tap", exchange = self.exchange, routing_key = "#" })
  return self
end
