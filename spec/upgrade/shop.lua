-- The app whose leftovers are carried through an upgrade, and the ways in which the specs steer and watch it.
--
-- It uses only the public API of the release. A message's id names its case, and until the app is `mended`, that says
-- how it goes wrong. A change here needs a new fixture: `./dev upgrade --record`.

local json = require("moonpost.native").json
local support = require "spec.support"

local APP = [[
local moonpost = require "moonpost"
local redis, MENDED = moonpost.redis.call, os.getenv "MENDED"
-- Done marks, recovered records and sent rows are kept as long as can be, so the fixture is good for ten years.
local YEARS = "3650d"

-- So many waits that a slow machine never uses them up.
local function often(wait)
  local waits = {}
  for index = 1, 60 do waits[index] = wait end
  return waits
end

local function note(what, name)
  return redis("HINCRBY", "$APP:" .. (MENDED and "after:" or "before:") .. what, name, 1)
end

local function hang(name)
  note("hanging", name)
  moonpost.sleep "10m"
end

local function go_wrong(msg, name, run)
  if name:find "^rejected" or (name == "recovered" and run == 1) then
    msg:reject "no such customer"
  elseif name == "parked" then
    msg:retry("100ms", "the bank is busy")
  elseif name == "interrupted" then
    hang(name)
  elseif name:find "^miswritten" then
    msg:write("INCR", "$APP:before:runs")
  elseif name == "staging" then
    msg:send("order", '{"id": "staged", "for": "Zoë"}', { id = "staged", delay = "1ms", headers = { tenant = "acme" } })
  end
end

local function handler(msg)
  local name = msg.headers.name or msg.id
  local run = note("runs", name)
  if name == "leased" and not MENDED then hang(name) end
  local reserved = msg:step("reserve", function()
    note("reserved", name)
    return { shelf = 7 }
  end)
  if name:find "^retrying" then
    msg:step("charge", function(key)
      redis("SADD", "$APP:idempotency keys:" .. name, key)
      assert(MENDED, "the bank is away")
    end)
  elseif name:find "^uncertain" then
    msg:step("pay", function()
      note("paid", name)
      if not MENDED then hang(name) end
    end, { once = true })
  end
  if not MENDED then go_wrong(msg, name, run) end
  msg:write("HINCRBY", "$APP:commits", name, 1)
  msg:write("HSET", "$APP:bodies", name, msg.body)
  msg:write("HSET", "$APP:attempts", name, msg.attempt)
  msg:write("HSET", "$APP:details", name, ("%s %s %d"):format(msg.routing_key, msg.headers.tenant, reserved.shelf))
end

local function consumer(options)
  options.exchange, options.handler, options.dedupe, options.retry = "$APP", handler, YEARS, often "3s"
  options.lease, options.timeout = MENDED and "15s" or "3s", options.timeout or "10m"
  return options
end

local function checked(routing_key, waits, options)
  options.exchange, options.routing_key, options.delivery, options.check_after = "$APP", routing_key, "check", waits
  return options
end

local function resend(id)
  if id == "rolled-back" then return moonpost.ROLLED_BACK end
  return id == "committed" and '{"id": "committed", "for": "Zoë"}' or nil
end

return {
  name = "$APP",
  partitions = 2,
  queue_type = os.getenv "QUEUE_TYPE",
  keep_recovered = YEARS,
  tables = { orders = { keep = YEARS, poll = "200ms" } },
  routes = {
    order = { exchange = "$APP", trace = true },
    audit = { exchange = "$APP" },
    payment = { exchange = "$APP" },
    -- No queue is bound to these two until the app is mended.
    stray = { exchange = "$APP", retry = {} },
    bounced = { exchange = "$APP", retry = often "3s" },
    checked = checked("order", often "2s", { resend = resend }),
    shared = checked("order", often "2s", { expect = { "$APP.billing", "crm.contacts" } }),
    hasty = checked("late", { "100ms" }, { resend = resend }),
  },
  consumers = {
    billing = consumer { bind = MENDED and { "order", "stray", "bounced" } or "order" },
    audit = consumer { bind = "audit", id = function(msg) return msg.data.id end },
    bank = consumer { bind = "payment", timeout = not MENDED and "500ms" or nil },
    late = consumer { bind = "late" },
  },
  timers = { report = { every = "1h", handler = function() end } },
  on_failed = function(failure) note("on_failed", failure.id) end,
  on_recovered = function(failure) note("on_recovered", failure.id) end,
}
]]

local Shop = {}
Shop.__index = Shop

-- Every queue that the release makes for it, with those first that messages leave by themselves.
Shop.QUEUES = {
  "checks.wait.2s",
  "billing.wait.3s",
  "checks.wait.100ms",
  "billing",
  "audit",
  "bank",
  "late",
  "failed",
  "checks",
  "receipts",
  "resend",
}

-- `database` is one of spec/support/databases. Commands are run by `shop.app`, which a spec may replace.
function Shop.new(database, env)
  env = env or {}
  env.MOONPOST_SQL_URL = database.url
  local app = support.app(APP, env)
  local amqp, redis = support.amqp(app.env.MOONPOST_AMQP_URL), support.redis(app.env.MOONPOST_REDIS_URL)
  return setmetatable({ app = app, name = app.name, database = database, amqp = amqp, redis = redis }, Shop)
end

function Shop.body(id)
  return id == "rejected-bytes" and "\0\xFF\xFE\r\n" or ('{"id": "%s", "for": "Zoë"}'):format(id)
end

-- Sends one message with `moonpost send`, which takes the further words.
function Shop:send(route, id, ...)
  return self.app:json("send", route, Shop.body(id), "--id", id, "--header", "tenant=acme", "--json", ...)
end

-- Adds a row to the message table, as a user's program would.
function Shop:insert(route, id)
  local statement = "INSERT INTO moonpost_messages (route, id, body, headers) VALUES (?, ?, ?, ?)"
  self.database:query(statement, route, id, Shop.body(id), '{"tenant": "acme"}')
end

-- The status of each row, by id.
function Shop:rows()
  local statuses = {}
  for _, row in ipairs(self.database:query "SELECT id, status FROM moonpost_messages") do
    statuses[row.id] = row.status
  end
  return statuses
end

-- One of the hashes that the handlers write.
function Shop:noted(what)
  local reply, found = self.redis("HGETALL", self.name .. ":" .. what), {}
  for index = 1, #reply, 2 do
    found[reply[index]] = tonumber(reply[index + 1]) or reply[index + 1]
  end
  return found
end

function Shop:depth(queue)
  return (self.amqp:depth(self.name .. "." .. queue))
end

function Shop:purge(queue)
  return self.amqp:call("queue.purge", { queue = self.name .. "." .. queue }).message_count
end

-- The receipt of a consumer in another language.
function Shop:receipt(consumer, route, id)
  local body = json.encode { consumer = consumer, receipts = { { route = route, id = id } } }
  assert(
    self.amqp:publish("", self.name .. ".receipts", body, { content_type = "application/json", delivery_mode = 2 })
  )
end

-- "STAGE STATUS" for each failure record, by id.
function Shop:failures()
  local found = {}
  for _, record in ipairs(self.app:json("failed", "list", "--json")) do
    assert(not found[record.id], "two failure records for " .. record.id)
    found[record.id] = record.stage .. " " .. record.status
  end
  return found
end

return Shop
