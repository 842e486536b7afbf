-- Every key of app.lua, with its check and its default; and what each becomes, with durations in seconds.

local schema = require "moonpost.app.schema"

local boolean, callable, duration = schema.of_type "boolean", schema.callable, schema.duration
local integer, list, map, record, size = schema.integer, schema.list, schema.map, schema.record, schema.size

local MIB = 1 << 20
-- RabbitMQ's timers take 32 bits of milliseconds.
local LONGEST_WAIT = "49d"
local queue_type, retry_in = schema.choice("quorum", "classic"), schema.choice("queue", "ledger")

---@class moonpost.RouteSpec
---@field name string
---@field exchange string
---@field routing_key string
---@field delivery "outbox"|"check"
---@field retry number[]
---@field check_after? number[]
---@field expect? string[]
---@field resend? function
---@field validate? function
---@field refusal? fun(data: any): string? Asks `validate`, under a guard.
---@field trace boolean
---@field check? moonpost.CheckPlan
---@field receipt_to? string

local route = record {
  exchange = { schema.text(0, 255), required = '"orders"' },
  routing_key = { schema.text(0, 255) },
  delivery = { schema.choice("outbox", "check"), default = "outbox" },
  retry = { list(duration "0s"), default = { "1s", "3s", "10s" } },
  check_after = { list(duration("1ms", LONGEST_WAIT)) },
  expect = { list(schema.text(1, 255), true) },
  resend = { callable },
  validate = { callable },
  trace = { boolean, default = false },
}

---@class moonpost.ConsumerSpec
---@field name string
---@field handler function
---@field exchange? string
---@field bind string[]
---@field bindings moonpost.Binding[]
---@field awaits? table<string, moonpost.AwaitSpec>
---@field events_of? string It is no consumer of the app's own, but reads the events of this one's `awaits`.
---@field events? moonpost.AwaitSpec[] Those, in the order of their names.
---@field sole_reader boolean One worker at a time reads its queue.
---@field queue string
---@field queue_type "quorum"|"classic"
---@field arguments? table
---@field declare boolean
---@field retry number[]
---@field retry_in "queue"|"ledger"
---@field jitter number The share by which each of those waits may be longer or shorter.
---@field concurrency integer
---@field slots integer How many messages its handlers can have at once.
---@field batch? { size: integer, wait: number }
---@field key? function
---@field ordered boolean|"skip_failed"
---@field per_key? { concurrency: integer, rate: { limit: integer, per: number }? }
---@field keyed boolean Its messages wait in the ledger, in their keys' lines.
---@field max_parked { count: integer, bytes: integer }
---@field in_order boolean It takes one message at a time, or is its queue's only active consumer.
---@field ignores_priority boolean We declare its queue, and without `x-max-priority`.
---@field prefetch integer
---@field fixed_prefetch boolean Otherwise it follows the handlers' pace and the size of the bodies.
---@field timeout number
---@field lease number
---@field dedupe number
---@field crashes integer
---@field id? function
---@field require_id boolean
---@field envelope? string A key of message/frameworks.lua.
---@field id_from_envelope? boolean
---@field decode? function
---@field numbers? "exact"
---@field reads? boolean It has `envelope`, `decode` or `numbers`.
---@field validate? function
---@field given_handler? function The app's own, if `handler` first calls `validate`.
---@field rate? { limit: integer, per: number }
---@field breaker? { failures: integer, cooldown: number }
---@field trace boolean

local rate = record { limit = { integer(1, 1000000), required = "10" }, per = { duration "1ms", default = "1s" } }

---@param least number
---@param most number
---@return moonpost.Check
local function number(least, most)
  return function(value, path)
    local sound = type(value) == "number" and value >= least and value <= most
    return sound and value or schema.refuse(path, "must be a number from %s to %s", least, most)
  end
end

local waits = list(duration("0s", LONGEST_WAIT))
local backoff = record {
  first = { duration("1ms", LONGEST_WAIT), required = '"1s"' },
  factor = { number(1, 1000), default = 2 },
  max = { duration("1ms", LONGEST_WAIT), default = "1h" },
  attempts = { integer(1, 10000), default = 10 },
  jitter = { number(0, 1), default = 0 },
}

---A list of waits, or a rule that makes one. The list then carries the rule's `jitter`.
---@type moonpost.Check
local function retry(value, path)
  if type(value) ~= "table" or value[1] ~= nil or next(value) == nil then
    return waits(value, path)
  end
  local rule = backoff(value, path)
  local made = {}
  made.jitter = rule.jitter
  for index = 1, rule.attempts - 1 do
    made[index] = math.floor(
      math.min(rule.first * rule.factor ^ (index - 1), math.max(rule.max, rule.first)) * 1000 + 0.5
    ) / 1000
  end
  return made
end

---@class moonpost.AwaitSpec
---@field name string
---@field exchange string
---@field bind string[]
---@field bindings moonpost.Binding[]
---@field key? function
---@field keep number

local await = record {
  exchange = { schema.text(1, 255), required = '"payments"' },
  bind = { list(schema.text(0, 255), true), required = '"payment.confirmed"' },
  key = { callable },
  keep = { duration("1s", "3650d"), default = "24h" },
}

local consumer = record {
  handler = { callable, required = 'require "handlers.name"' },
  exchange = { schema.text(1, 255) },
  bind = { list(schema.text(0, 255), true), default = {} },
  queue = { schema.text(1, 230) },
  queue_type = { queue_type },
  arguments = { schema.of_type "table" },
  declare = { boolean, default = true },
  retry = { retry, default = { "10s", "1m", "5m", "30m", "2h" } },
  retry_in = { retry_in },
  concurrency = { integer(1, 30000), default = 32 },
  prefetch = { integer(1, 65535) },
  timeout = { duration "1ms", default = "30s" },
  lease = { duration "100ms", default = "15s" },
  dedupe = { duration "1s", default = "24h" },
  crashes = { integer(3, 1000), default = 5 },
  id = { callable },
  require_id = { boolean, default = false },
  envelope = { schema.choice("celery", "cloudevents", "masstransit", "nservicebus") },
  decode = { callable },
  numbers = { schema.choice "exact" },
  validate = { callable },
  rate = { rate },
  awaits = { map(schema.name, await) },
  key = { callable },
  ordered = { schema.boolean_or "skip_failed", default = false },
  per_key = { record { concurrency = { integer(1, 30000) }, rate = { rate } } },
  max_parked = {
    record { count = { integer(1, 1 << 40), default = 1000000 }, bytes = { size(1, 1 << 46), default = "1GiB" } },
    default = {},
  },
  batch = {
    record { size = { integer(1, 10000), required = "500" }, wait = { duration("0s", "5m"), default = "1s" } },
  },
  breaker = {
    record { failures = { integer(1, 1000000), default = 5 }, cooldown = { duration "1ms", default = "30s" } },
  },
  trace = { boolean, default = false },
}

---@class moonpost.TimerSpec
---@field name string
---@field handler function
---@field every? number
---@field cron? string
---@field timezone? string
---@field missed "once"|"skip"
---@field timeout number
---@field schedule? { next: fun(self: any, time: number): integer? }

local timer = record {
  handler = { callable, required = "function() ... end" },
  every = { duration "10ms" },
  cron = { schema.text(1, 1000) },
  timezone = { schema.text(1, 100) },
  missed = { schema.choice("once", "skip"), default = "once" },
  timeout = { duration "1ms", default = "5m" },
}

---@class moonpost.WebhookSpec
---@field name string
---@field route string
---@field verify function
---@field headers string[] In lower case.
---@field timeout number
---@field max_size integer

local webhook = record {
  route = { schema.text(1, 200), required = '"payment.event"' },
  verify = { callable, required = "function(request) ... end" },
  headers = { list(schema.text(1, 255), true), default = {} },
  timeout = { duration "1ms", default = "5s" },
  max_size = { size(1, 120 * MIB) },
}

---@class moonpost.TableSpec
---@field name string
---@field table string
---@field keep number
---@field poll number
---@field database? string

local function database(value, path)
  if type(value) ~= "string" or #value > 50 or not value:find "^%l[%l%d_]*$" then
    schema.refuse(path, "must be a name of small letters, digits and _, since it becomes part of a variable's")
  end
  return value
end

local message_table = record {
  database = { database },
  table = { schema.text(1, 127), default = "moonpost_messages" },
  keep = { duration "1s", default = "7d" },
  poll = { duration "10ms", default = "1s" },
}

---@class moonpost.InboxSpec
---@field table string
---@field keep number
---@field database? string
---@field declared boolean The app has the key, so the table must exist.

local inbox = record {
  table = { schema.text(1, 127), default = "moonpost_inbox" },
  keep = { duration "1s", default = "7d" },
  database = { database },
}

---@class moonpost.ExchangeSpec
---@field type string
---@field declare boolean

local exchange = record {
  type = { schema.choice("topic", "direct", "fanout"), default = "topic" },
  declare = { boolean, default = true },
}

---@class moonpost.Limits
---@field body integer
---@field id integer
---@field nesting integer
---@field memory integer
---@field cpu number
---@field outbox integer
---@field unconfirmed integer
---@field held integer

local limits = record {
  body = { size(1, 120 * MIB), default = "8MiB" },
  id = { integer(36, 255), default = 255 },
  nesting = { integer(2, 200), default = 64 },
  memory = { size(8 * MIB, 1 << 46), default = "512MiB" },
  cpu = { duration "10ms", default = "1s" },
  outbox = { integer(1, 1 << 40), default = 1000000 },
  unconfirmed = { size(1, 1 << 40), default = "16MiB" },
  held = { size(MIB, 1 << 40), default = "128MiB" },
}

---@class moonpost.AppSpec
---@field name string
---@field release? string The label.
---@field routes table<string, moonpost.RouteSpec>
---@field consumers table<string, moonpost.ConsumerSpec>
---@field timers table<string, moonpost.TimerSpec>
---@field webhooks table<string, moonpost.WebhookSpec>
---@field tables table<string, moonpost.TableSpec>
---@field inbox moonpost.InboxSpec
---@field databases string[]
---@field exchanges table<string, moonpost.ExchangeSpec> All that the app uses, except the broker's own.
---@field on_failed? function
---@field on_recovered? function
---@field queue_type "quorum"|"classic"
---@field retry_in "queue"|"ledger"
---@field partitions integer
---@field server_timeout number
---@field shutdown number
---@field keep_recovered number
---@field limits moonpost.Limits
---@field checked? number The longest run of checks, if any route has check delivery.

return record {
  name = { schema.name, required = '"shop"' },
  release = { schema.text(1, 100) },
  routes = { map(schema.text(1, 200), route), default = {} },
  consumers = { map(schema.name, consumer), default = {} },
  timers = { map(schema.name, timer), default = {} },
  webhooks = { map(schema.name, webhook), default = {} },
  tables = { map(schema.name, message_table), default = {} },
  inbox = { inbox, default = {} },
  databases = { list(database, true), default = {} },
  exchanges = { map(schema.text(1, 255), exchange), default = {} },
  on_failed = { callable },
  on_recovered = { callable },
  queue_type = { queue_type, default = "quorum" },
  retry_in = { retry_in, default = "queue" },
  partitions = { integer(1, 1024), default = 1 },
  server_timeout = { duration "10ms", default = "30s" },
  shutdown = { duration "0s", default = "25s" },
  keep_recovered = { duration "1s", default = "7d" },
  limits = { limits, default = {} },
}
