-- What each role is made of, and what each of its parts is given. A part reaches another only through the ledger, the
-- broker, the event sink, or a function that it gets here.

local ClaimBatches = require "moonpost.ledger.claim_batches"
local OwnQueue = require "moonpost.worker.own_queue"
local old_workers = require "moonpost.worker.old_workers"
local queues = require "moonpost.message.queues"
local sql_target = require "moonpost.clients.sql.target"

---A running part of a role.
---@class moonpost.Part
---@field apply? fun(self: any, app: moonpost.AppSpec, generation: moonpost.Generation) At the start, and after each reload.
---@field ready? fun(self: any): boolean, moonpost.Error? Whether it works; or why the broker will not let it.
---@field stop fun(self: any) Takes no more work. Does not wait.
---@field idle? fun(self: any): boolean Whether the work that it had is finished.
---@field abort? fun(self: any) Gives up what is still running.

local roles = {}

---@type table<string, string[]>
roles.PARTS = {
  producer = { "resender" },
  consumer = { "consumers", "schedules", "inboxes" },
  checker = { "checker" },
  scanner = { "scanner", "inboxes", "overdue", "tables" },
  failed = { "failed" },
}

---@param object table
---@param name string
---@return function method That is called without the object.
function roles.bound(object, name)
  return function(...)
    return object[name](object, ...)
  end
end
local bound = roles.bound

---@type table<string, fun(worker: moonpost.Worker): moonpost.Part>
local start = {}
roles.start = start

---@param worker moonpost.Worker
---@return fun(name: string?): moonpost.SqlPool
local function databases(worker)
  return function(name)
    return worker:service("sql", name)
  end
end

---@param worker moonpost.Worker
---@return moonpost.Origin
local function origin(worker)
  return { ids = worker.ids, host = worker.host, tracer = worker.tracer }
end

---Whatever its roles, a worker looks after the broker.
function start.upkeep(worker)
  local consumes = false
  for _, role in ipairs(worker.roles) do
    consumes = consumes or role == "consumer"
  end
  return require("moonpost.worker.topology.upkeep").start {
    loop = worker.loop,
    log = worker.log,
    amqp = worker.amqp,
    publisher = worker.publisher,
    topology = worker.topology,
    inventory = worker.inventory,
    control = worker.control,
    announce = bound(worker.presence, "beat"),
    consumes = consumes,
    interval = worker:setting "REVIEW_INTERVAL",
  }
end

function start.consumers(worker)
  local producer, presence = worker.producer, worker.presence
  return require("moonpost.roles.consumer.group").start {
    loop = worker.loop,
    log = worker.log,
    events = worker.events,
    origin = origin(worker),
    shares = worker.shares,
    ledger = worker.ledger,
    claim_batches = ClaimBatches.new(worker.ledger),
    control = worker.control,
    failures = worker.failures,
    lines = worker.lines,
    workflows = worker.workflows,
    old_worker = old_workers.watch(worker.control, worker.loop),
    amqp = worker.amqp,
    depth = bound(worker.topology, "depth"),
    outbox = producer.outbox,
    publisher = worker.publisher,
    subscribe = bound(worker, "subscribe"),
    wait_queue_for = bound(worker.topology, "wait_queue_for"),
    hand_on = bound(producer, "hand_on"),
    publish = bound(producer, "publish"),
    park = bound(producer, "park"),
    report = bound(producer, "report"),
    prepare_intent = bound(producer, "prepare_intent"),
    await_follow_up = bound(producer, "await_follow_up"),
    announce = bound(presence, "refresh"),
    database = databases(worker),
    is_paused = function(consumer)
      -- Until Redis has said what is paused, every consumer is.
      return presence.paused[consumer] or not presence.heard
    end,
  }
end

function start.scanner(worker)
  return require("moonpost.roles.scanner").start {
    loop = worker.loop,
    events = worker.events,
    partitions = worker.ledger.partitions,
    outbox = worker.producer.outbox,
    publisher = worker.publisher,
    scan_lines = bound(worker.producer.intents, "scan"),
    publish = bound(worker.producer, "publish"),
    fail = bound(worker.producer, "fail"),
  }
end

function start.overdue(worker)
  return require("moonpost.roles.scanner.overdue").start {
    loop = worker.loop,
    events = worker.events,
    store = require("moonpost.ledger.overdue").new(worker.ledger),
    control = worker.control,
    inventory = worker.inventory,
    lines = worker.lines,
    depth = bound(worker.topology, "depth"),
    deadline = bound(worker, "deadline"),
    -- Five minutes by default, which outlasts the three that RabbitMQ takes to try a dead letter again.
    interval = 30 * worker.upkeep.seconds,
  }
end

function start.tables(worker)
  return require("moonpost.roles.scanner.tables").start {
    loop = worker.loop,
    log = worker.log,
    origin = origin(worker),
    publisher = worker.publisher,
    publish = bound(worker.producer, "publish"),
    fail = bound(worker.producer, "fail"),
    take_turn = function(name, seconds)
      local has_room = worker.lines:size(worker.lines.SENDS) < worker.app.limits.outbox
      return has_room and worker.control:take_turn(name, seconds) or nil
    end,
    sql_url = function(database)
      return worker:setting(sql_target.setting(database))
    end,
  }
end

function start.inboxes(worker)
  local prunes = false
  for _, role in ipairs(worker.roles) do
    prunes = prunes or role == "scanner"
  end
  return require("moonpost.roles.scanner.inboxes").start {
    loop = worker.loop,
    log = worker.log,
    ledger = worker.ledger,
    prunes = prunes,
    database = databases(worker),
    has_url = function(database)
      return worker:setting(sql_target.setting(database)) ~= nil
    end,
  }
end

function start.schedules(worker)
  return require("moonpost.timers.schedules").start { loop = worker.loop, log = worker.log, control = worker.control }
end

---@param worker moonpost.Worker
---@return moonpost.TakeQueue
local function queue_taker(worker)
  local needs =
    { loop = worker.loop, log = worker.log, failures = worker.failures, subscribe = bound(worker, "subscribe") }
  return function(purpose, handle)
    return OwnQueue.new(needs, queues.name(worker.app.name, purpose), handle)
  end
end

function start.resender(worker)
  return require("moonpost.roles.producer.resender").start {
    log = worker.log,
    events = worker.events,
    origin = origin(worker),
    failures = worker.failures,
    publisher = worker.publisher,
    take_queue = queue_taker(worker),
    fail = bound(worker.producer, "fail"),
  }
end

function start.checker(worker)
  return require("moonpost.roles.checker").start {
    loop = worker.loop,
    log = worker.log,
    events = worker.events,
    ledger = worker.ledger,
    take_queue = queue_taker(worker),
    depth = bound(worker.topology, "depth"),
    schedule = bound(worker.checks, "schedule"),
    command = bound(worker.checks, "command"),
  }
end

---The failed role before it is started, which is all that a replay or a discard takes.
---@param worker moonpost.Worker
---@return moonpost.Failed
function roles.failed(worker)
  return require("moonpost.roles.failed").new({
    loop = worker.loop,
    events = worker.events,
    origin = origin(worker),
    partitions = worker.ledger.partitions,
    failures = worker.failures,
    control = worker.control,
    publisher = worker.publisher,
    take_queue = queue_taker(worker),
    lines = worker.lines,
    hand_on = bound(worker.producer, "hand_on"),
    deadline = bound(worker, "deadline"),
  }, worker.generation)
end

function start.failed(worker)
  return roles.failed(worker):start()
end

return roles
