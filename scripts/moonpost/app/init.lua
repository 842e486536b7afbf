-- Turns what app.lua returns into an AppSpec: checks each key, then what the keys must agree on.

local amqp = require("moonpost.native").amqp
local awaits = require "moonpost.app.awaits"
local bindings = require "moonpost.app.bindings"
local duration = require "moonpost.duration"
local keys = require "moonpost.app.keys"
local queues = require "moonpost.message.queues"
local schema = require "moonpost.app.schema"
local sql = require "moonpost.clients.sql"
local table_schema = require "moonpost.message.table_schema"
local text = require "moonpost.text"

local refuse, path_of = schema.refuse, schema.path

-- Such a consumer only parks what it reads, whatever its handlers do.
local KEYED_PREFETCH = 256

local app = {}

---The app's own consumers that a route reaches.
---@param spec moonpost.AppSpec
---@param route { exchange: string?, routing_key: string? }
---@return moonpost.ConsumerSpec[]
function app.audience(spec, route)
  local found = {}
  for _, name in ipairs(text.keys(spec.consumers)) do
    local consumer = spec.consumers[name]
    local reached = route.exchange == "" and route.routing_key == consumer.queue
      or bindings.reach(spec, consumer.bindings, route.exchange, route.routing_key)
    found[#found + 1] = reached and consumer or nil
  end
  return found
end

---@param spec moonpost.AppSpec
---@param name string?
local function use_exchange(spec, name)
  if name and name ~= "" and not text.starts(name, "amq.") then
    spec.exchanges[name] = spec.exchanges[name] or { type = "topic", declare = true }
  end
end

---How a consumer's messages wait and run: retries, keys, batches and the prefetch.
---@param spec moonpost.AppSpec
---@param consumer moonpost.ConsumerSpec
---@param path string
local function settle_flow(spec, consumer, path)
  local per_key, size = consumer.per_key, consumer.batch and consumer.batch.size or 1
  consumer.jitter = rawget(consumer.retry, "jitter") or 0
  rawset(consumer.retry, "jitter", nil)
  if consumer.jitter > 0 and consumer.retry_in == "queue" then
    refuse(
      path .. ".retry_in",
      "a wait queue has one delay, so retries with `jitter` wait in the ledger (remove this key)"
    )
  elseif consumer.ordered and per_key and (per_key.concurrency or 1) > 1 then
    refuse(path .. ".per_key.concurrency", "an `ordered` key runs one message at a time (remove one of the two)")
  elseif per_key and not next(per_key) then
    refuse(path .. ".per_key", "needs `concurrency` or `rate`")
  elseif consumer.ordered and (consumer.arguments or {})["x-max-priority"] then
    refuse(path .. ".ordered", "a queue with `x-max-priority` lets messages pass one another (remove one of the two)")
  elseif per_key then
    per_key.concurrency = per_key.concurrency or consumer.ordered and 1 or 30000
  end
  consumer.keyed, consumer.slots = consumer.ordered ~= false or per_key ~= nil, consumer.concurrency * size
  consumer.retry_in = (consumer.keyed or consumer.jitter > 0) and "ledger" or consumer.retry_in or spec.retry_in
  consumer.sole_reader = consumer.ordered ~= false or consumer.events_of ~= nil
  consumer.in_order = consumer.concurrency == 1 or (consumer.arguments or {})["x-single-active-consumer"] == true
  -- A new prefetch takes a new subscription, which a single active consumer or another's queue may not stand.
  -- A quorum queue puts what a dead reader had behind what others have returned, so each must fetch all of that at once.
  local steady = consumer.in_order or consumer.ordered ~= false
  consumer.fixed_prefetch = consumer.prefetch ~= nil or steady or not consumer.declare
  local default = consumer.keyed and math.max(KEYED_PREFETCH, 2 * size)
    or consumer.slots + math.max(consumer.concurrency, size)
  consumer.prefetch = math.min(math.max(consumer.prefetch or default, size), 65535)
end

---@param spec moonpost.AppSpec
local function settle_consumers(spec)
  local owners = {}
  awaits.add_readers(spec)
  for _, purpose in ipairs(queues.OWN) do
    owners[queues.name(spec.name, purpose)] = "Moonpost itself"
  end
  for _, name in ipairs(text.keys(spec.consumers)) do
    local consumer, path = spec.consumers[name], path_of("consumers", name)
    if consumer.bind[1] and not consumer.exchange then
      refuse(path .. ".exchange", 'missing, although there is a `bind` (try `exchange = "orders"`)')
    elseif consumer.exchange and not consumer.bind[1] then
      refuse(path .. ".bind", 'missing, so nothing would arrive (try `bind = "order.*"`, or "#" for everything)')
    elseif not (consumer.exchange or consumer.queue or consumer.events_of) then
      refuse(path, "needs `exchange` and `bind`, or a `queue`")
    end
    local encoded, reason = amqp.encode_table(consumer.arguments or {})
    if not encoded then
      refuse(path .. ".arguments", "%s", reason)
    end
    consumer.name, consumer.queue = name, consumer.queue or queues.name(spec.name, name)
    consumer.queue_type = consumer.queue_type or spec.queue_type
    settle_flow(spec, consumer, path)
    consumer.ignores_priority = consumer.declare and not (consumer.arguments or {})["x-max-priority"]
    if owners[consumer.queue] then
      refuse(path, "its queue %s is used by %s (choose another name)", consumer.queue, owners[consumer.queue])
    end
    owners[consumer.queue] = path
    consumer.bindings = bindings.add(consumer.bindings or {}, consumer)
    for _, binding in ipairs(consumer.bindings) do
      use_exchange(spec, binding.exchange)
    end
  end
end

---@param spec moonpost.AppSpec
---@param route moonpost.RouteSpec
---@param path string
local function settle_checks(spec, route, path)
  local waits, span, audience = route.check_after or { 300, 600, 1200 }, 0, app.audience(spec, route)
  if not waits[1] then
    refuse(path .. ".check_after", 'must not be empty (try { "5m", "10m", "20m" })')
  end
  for _, seconds in ipairs(waits) do
    span = span + seconds
  end
  local expect, own = route.expect or {}, {}
  for _, consumer in ipairs(audience) do
    own[consumer.name] = true
    expect[#expect + 1] = not route.expect and spec.name .. "." .. consumer.name or nil
    if span >= consumer.dedupe then
      local message =
        "the checks take %s, so a resend could come after consumers.%s has forgotten the message (raise its `dedupe`)"
      refuse(path .. ".check_after", message, duration.format(span), consumer.name)
    end
  end
  if not expect[1] then
    refuse(path .. ".expect", 'no consumer is expected, so the checks would prove nothing (try { "app.consumer" })')
  end
  for index, name in ipairs(expect) do
    if not name:find "^.+%..+$" then
      refuse(
        path_of(path .. ".expect", index),
        '%s is not of the form "app.consumer" (try "%s.%s")',
        text.quote(name),
        own[name] and spec.name or "app",
        name
      )
    end
  end
  route.check_after, route.expect, route.receipt_to = waits, expect, queues.name(spec.name, "receipts")
  route.check, spec.checked = { after = waits, expect = expect }, math.max(spec.checked or 0, span)
end

---@param spec moonpost.AppSpec
local function settle_routes(spec)
  for _, name in ipairs(text.keys(spec.routes)) do
    local route, path = spec.routes[name], path_of("routes", name)
    route.name, route.routing_key = name, route.routing_key or name
    use_exchange(spec, route.exchange)
    for _, key in ipairs(route.delivery == "outbox" and { "check_after", "expect", "resend" } or {}) do
      if route[key] then
        refuse(path_of(path, key), 'only applies to check delivery (add `delivery = "check"`)')
      end
    end
    if route.delivery == "check" then
      settle_checks(spec, route, path)
    end
  end
end

---@param spec moonpost.AppSpec
local function settle_timers(spec)
  for _, name in ipairs(text.keys(spec.timers)) do
    local timer, path = spec.timers[name], path_of("timers", name)
    timer.name = name
    if (timer.every == nil) == (timer.cron == nil) then
      refuse(path, 'needs either `every = "10s"` or `cron = "0 * * * *"`')
    elseif timer.timezone and not timer.cron then
      refuse(path .. ".timezone", "only applies to `cron`")
    elseif timer.cron then
      local schedule, reason = require("moonpost.timers.cron").parse(timer.cron, timer.timezone)
      timer.schedule = schedule or refuse(path .. ".cron", "%s", reason)
    end
  end
end

---@param spec moonpost.AppSpec
local function settle_webhooks(spec)
  for _, name in ipairs(text.keys(spec.webhooks)) do
    local hook, path = spec.webhooks[name], path_of("webhooks", name)
    hook.name, hook.max_size = name, hook.max_size or spec.limits.body
    if not spec.routes[hook.route] then
      refuse(path .. ".route", "unknown route %s (%s)", text.quote(hook.route), text.suggest(hook.route, spec.routes))
    elseif hook.max_size > spec.limits.body then
      refuse(path .. ".max_size", "a message may have only %d bytes (raise limits.body)", spec.limits.body)
    end
    for index, header in ipairs(hook.headers) do
      hook.headers[index] = header:find "^[%w_.-]+$" and header:lower()
        or refuse(path_of(path .. ".headers", index), '%s is no header (try "x-event-type")', text.quote(header))
    end
  end
end

---@param spec moonpost.AppSpec
---@param place { table: string, database: string? }
---@param path string
local function check_table(spec, place, path)
  local named, err = pcall(table_schema.names, "postgres", place.table)
  if not named then
    refuse(path .. ".table", "%s", err)
  end
  local known, reason = pcall(sql.named, spec, place.database)
  if not known then
    refuse(path .. ".database", "%s", reason)
  end
end

---@param spec moonpost.AppSpec
local function settle_sql(spec)
  for _, name in ipairs(text.keys(spec.tables)) do
    spec.tables[name].name = name
    check_table(spec, spec.tables[name], path_of("tables", name))
  end
  check_table(spec, spec.inbox, "inbox")
  for _, name in ipairs(spec.inbox.declared and text.keys(spec.consumers) or {}) do
    local span = 0
    for _, seconds in ipairs(spec.consumers[name].retry) do
      span = span + seconds
    end
    if span >= spec.inbox.keep then
      refuse("inbox.keep", "must outlast the retries of consumers.%s, which take %s", name, duration.format(span))
    end
  end
end

---Raises an error of code "invalid" that names the path.
---@param given any
---@return moonpost.AppSpec
function app.settle(given)
  if type(given) ~= "table" then
    refuse("", 'it returned %s, not a table (end it with `return { name = "shop", ... }`)', text.quote(given))
  end
  local spec = keys(given, "") --[[@as moonpost.AppSpec]]
  settle_consumers(spec)
  settle_routes(spec)
  settle_timers(spec)
  settle_webhooks(spec)
  spec.inbox.declared = given.inbox ~= nil
  settle_sql(spec)
  return spec
end

return app
