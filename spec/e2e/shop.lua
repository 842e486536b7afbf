-- The app of the end-to-end specs: a route `job` and a consumer `work`, which notes in Redis each run and each commit.

local support = require "spec.support"

local SOURCE = [[
local moonpost = require "moonpost"
local redis = moonpost.redis.call

-- Holds a handler until the spec calls `release`.
local function hold()
  while redis("EXISTS", "$APP:released") == 0 do
    moonpost.sleep "20ms"
  end
end

local function handle(msg)
  <handler>
end

return {
  name = "$APP",
  routes = { job = { exchange = "$APP", <route> }, <routes> },
  consumers = {
    work = {
      exchange = "$APP",
      bind = "job",
      handler = function(msg)
        redis("RPUSH", "$APP:runs", msg.id or "-")
        msg:write("RPUSH", "$APP:done", msg.id or "-")
        return handle(msg)
      end,
      <consumer>
    },
    <consumers>
  },
  <app>
}
]]

local Shop = setmetatable({}, { __index = require "spec.support.app" })
Shop.__index = Shop

-- `parts` fills the gaps of the source above; `parts.env` is the app's environment.
function Shop.new(parts)
  parts = parts or {}
  local self = setmetatable(support.app({}, parts.env), Shop)
  self.redis, self.broker = support.redis(parts.redis_url), support.amqp(parts.amqp_url)
  self:edit(parts)
  return self
end

function Shop:edit(parts)
  self:write(
    "app.lua",
    SOURCE:gsub("<(%l+)>", function(gap)
      return parts[gap] or ""
    end)
  )
end

function Shop:list(name)
  return self.redis("LRANGE", self.name .. ":" .. name, 0, -1)
end

-- Waits until a list holds exactly these values, in any order.
function Shop:expect(name, wanted)
  wanted = table.move(wanted, 1, #wanted, 1, {})
  table.sort(wanted)
  support.eventually(function()
    local seen = self:list(name)
    table.sort(seen)
    require("luassert").same(wanted, seen)
  end, "the list " .. name)
end

function Shop:release()
  self.redis("SET", self.name .. ":released", 1)
end

function Shop:send(id, data, ...)
  return self:ok("send", "job", data or "{}", "--id", id, ...)
end

-- Publishes as another program would.
function Shop:publish(body, properties)
  assert(self.broker:publish(self.name, "job", body, properties), "no queue took the message")
end

function Shop:status()
  return self:json("status", "--json")
end

-- Waits until the failed store has this many records of a status, and returns them whole, ordered by id.
function Shop:failures(count, status)
  local records = support.eventually(function()
    local shown = self:json("failed", "show", "--all", "--json", "--status", status or "failed")
    return #shown == count and shown
  end, ("%d records of status %s"):format(count, status or "failed"))
  table.sort(records, function(a, b)
    return a.id < b.id
  end)
  return records
end

-- Stops a worker, and checks that it left nothing behind: whatever it had not acked is then back in the queue.
function Shop:finish(worker)
  local assert = require "luassert"
  assert.equal(0, worker:stop())
  support.eventually(function()
    assert.same({ 0, 0 }, { self.broker:depth(self.name .. ".work") })
  end, "an empty queue")
  assert.equal(0, self:status().outbox.records)
end

-- The ids "1" to "count", and input for `send --id-field n` that gives them.
function Shop.numbered(count)
  local ids, lines = {}, {}
  for n = 1, count do
    ids[n], lines[n] = tostring(n), ('{"n":%d}\n'):format(n)
  end
  return ids, table.concat(lines)
end

return Shop
