-- `./dev upgrade --record`: has the release leave its data on private servers, and writes all of it to the fixture.

local Shop = require "spec.upgrade.shop"
local builds = require "spec.upgrade.builds"
local databases = require "spec.support.databases"
local fixture = require "spec.upgrade.fixture"
local json = require("moonpost.native").json
local leftovers = require "spec.upgrade.leftovers"
local support = require "spec.support"

local broker = support.servers.rabbitmq()
local env = { MOONPOST_AMQP_URL = broker.url, MOONPOST_REDIS_URL = support.servers.redis().url }
local shop, calls = Shop.new(databases.new "postgres", env), {}

local function add(...)
  calls[#calls + 1] = { ... }
end

-- Empties the queues. It must follow the release's last step at once, while retries and checks still wait.
local function take_messages()
  local messages = {}
  for _, name in ipairs(Shop.QUEUES) do
    local queue, before = shop.name .. "." .. name, #messages
    while shop:depth(name) > 0 do
      local message = assert(shop.amqp:get(queue))
      -- The broker adds this header as it hands a message out.
      message.properties.headers["x-delivery-count"] = nil
      -- One that came through the app's exchange must come that way again, to keep its routing key.
      local routing_key = message.exchange == "" and queue or message.routing_key
      messages[#messages + 1] =
        { "message", message.exchange, routing_key, json.encode(message.properties), message.body }
    end
    local idle = name == "bank" or name == "checks.wait.100ms"
    assert(idle or #messages > before, name .. " is empty, perhaps because the machine is busy: record again")
  end
  return messages
end

local function listed(what, ...)
  local rows = assert(json.decode(assert(broker:ctl("list_" .. what, "--formatter", "json", ...))))
  local first = ...
  table.sort(rows, function(a, b)
    return a[first] < b[first]
  end)
  return ipairs(rows)
end

local function add_topology()
  for _, exchange in listed("exchanges", "name", "type") do
    if exchange.name == shop.name then
      add("exchange", exchange.name, exchange.type)
    end
  end
  for index, queue in listed("queues", "name", "arguments") do
    assert(Shop.QUEUES[index], "the release has made a queue that shop.lua does not list")
    local arguments = {}
    for _, argument in ipairs(queue.arguments) do
      arguments[argument[1]] = argument[3]
    end
    add("queue", queue.name, (json.encode(arguments)))
  end
  for _, binding in listed("bindings", "destination_name", "source_name", "routing_key") do
    if binding.source_name ~= "" then
      add("binding", binding.source_name, binding.destination_name, binding.routing_key)
    end
  end
end

local function add_key(key)
  local redis = shop.redis
  local kind, lasts = redis("TYPE", key), redis("PTTL", key)
  if kind == "string" then
    add("redis", "SET", key, redis("GET", key))
  elseif kind == "set" then
    add("redis", "SADD", key, table.unpack(redis("SMEMBERS", key)))
  elseif kind == "list" then
    add("redis", "RPUSH", key, table.unpack(redis("LRANGE", key, 0, -1)))
  elseif kind == "hash" then
    local fields = redis("HGETALL", key)
    for at = 1, #fields, 2 do
      -- A worker's report names its app.lua, in a scratch folder of this machine.
      local value = fields[at + 1]:gsub('"file":"[^"]*"', '"file":"/srv/shop/app.lua"')
      add("redis", "HSET", key, fields[at], value)
    end
  else
    local members = redis("ZRANGE", key, 0, -1, "WITHSCORES")
    for at = 1, #members, 2 do
      add("redis", "ZADD", key, members[at + 1], members[at])
    end
  end
  if lasts > 0 then
    add("redis", "PEXPIRE", key, lasts)
  end
end

local ROWS = [[
SELECT format(
  'INSERT INTO moonpost_messages (route, id, body, headers, status, attempts, error, due_at) '
  'VALUES (%L, %L, %L, %L, %s, %s, %L, now() + interval %L)',
  route, id, body, headers, status, attempts, error, due_at - now()
) AS statement FROM moonpost_messages ORDER BY seq]]

local function add_table()
  for _, statement in ipairs(shop.app:json("schema", "--json").statements) do
    add("sql", statement)
  end
  for _, row in ipairs(shop.database:query(ROWS)) do
    add("sql", row.statement)
  end
end

shop.app = builds.release(shop.app)
leftovers.all(shop)
local messages, now, keys = take_messages(), os.time() * 1000, shop.redis("KEYS", "*")
table.sort(keys)
for _, key in ipairs(keys) do
  add_key(key)
end
add_table()
add_topology()
table.move(messages, 1, #messages, #calls + 1, calls)
fixture.write(calls, shop.name, now)
io.stdout:write(("wrote %d calls to %s\n"):format(#calls, fixture.PATH))
