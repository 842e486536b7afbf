-- One process's share of an app: its generation, its connections and its roles, from start to a clean stop.

local Amqp = require "moonpost.clients.amqp"
local Checks = require "moonpost.roles.producer.checks"
local Control = require "moonpost.ledger.control"
local Events = require "moonpost.worker.events"
local Failures = require "moonpost.ledger.failures"
local Generation = require "moonpost.app.generation"
local Holding = require "moonpost.worker.holding"
local Ids = require "moonpost.ids"
local Inventory = require "moonpost.ledger.inventory"
local Ledger = require "moonpost.ledger"
local Lines = require "moonpost.ledger.lines"
local Log = require "moonpost.log"
local Presence = require "moonpost.worker.presence"
local Producer = require "moonpost.roles.producer"
local Publisher = require "moonpost.clients.amqp.publisher"
local Redis = require "moonpost.clients.redis"
local Releases = require "moonpost.worker.releases"
local Shares = require "moonpost.app.shares"
local Spans = require "moonpost.worker.spans"
local Subscription = require "moonpost.clients.amqp.subscription"
local Tally = require "moonpost.worker.events.tally"
local Timeline = require "moonpost.ledger.timeline"
local Topology = require "moonpost.worker.topology"
local Workflows = require "moonpost.ledger.workflows"
local endpoints = require "moonpost.clients.endpoints"
local errors = require "moonpost.errors"
local log_events = require "moonpost.worker.events.log"
local old_workers = require "moonpost.worker.old_workers"
local roles = require "moonpost.worker.roles"
local task = require "moonpost.async.task"
local text = require "moonpost.text"
local timeline_events = require "moonpost.worker.events.timeline"

local LOOK_SECONDS, FIRST_TRY_SECONDS, FLUSH_SECONDS = 0.01, 2, 5

---@class moonpost.WorkerOptions
---@field app string|table The path of app.lua, or what it would return.
---@field roles? string[] None makes a worker that can send and look, as commands do.
---@field server_timeout? number In place of the app's.
---@field settings? table<string, string> Stand in for variables that are not set, by their names less MOONPOST_.
---@field globals? table Further globals for the app's files.
---@field wrap_require? fun(require: function): function Gives the `require` that the app's files see.
---@field without_secrets? boolean None of the app's functions will run, so a missing secret does not stop the load.
---@field log_level? string
---@field log_format? string

---@class moonpost.Worker: moonpost.Origin
---@field id string
---@field host moonpost.Host
---@field loop moonpost.Loop
---@field log moonpost.Log
---@field ids moonpost.Ids
---@field options moonpost.WorkerOptions
---@field roles string[]
---@field state table `moonpost.state`.
---@field generation moonpost.Generation
---@field app moonpost.AppSpec
---@field amqp moonpost.Amqp For consuming and declaring.
---@field publisher moonpost.Publisher
---@field topology moonpost.Topology
---@field inventory moonpost.Inventory
---@field upkeep? moonpost.Upkeep Once it has started, if it has a role.
---@field redis_endpoints moonpost.Endpoint[]
---@field ledger moonpost.Ledger
---@field failures moonpost.Failures
---@field control moonpost.Control
---@field lines moonpost.Lines
---@field workflows moonpost.Workflows
---@field timeline moonpost.Timeline
---@field producer moonpost.Producer
---@field presence moonpost.Presence
---@field releases moonpost.Releases
---@field admin? moonpost.Admin
---@field webhooks? moonpost.Webhooks
---@field parts table<string, any>
---@field checks moonpost.Checks
---@field events moonpost.Events
---@field tally moonpost.Tally
---@field spans moonpost.Spans
---@field shares moonpost.Shares
---@field share moonpost.Share That of timers and hooks.
---@field systemd? moonpost.Systemd
---@field started? boolean
---@field stopping? boolean
---@field private holding moonpost.Holding
---@field private part_list moonpost.Part[]
---@field publishing moonpost.Amqp
---@field private services table<string, any>
local Worker = {}
Worker.__index = Worker

Worker.ROLES = { "producer", "consumer", "checker", "scanner", "failed" }

---Loads the app, and touches no server. Like the other methods, it runs in a task and raises a moonpost.Error.
---@param loop moonpost.Loop
---@param options moonpost.WorkerOptions
---@return moonpost.Worker
function Worker.new(loop, options)
  local host = loop.host
  local self = setmetatable({ host = host, loop = loop, options = options, state = {}, services = {} }, Worker)
  self.log, self.ids, self.parts, self.part_list = Log.new(host, options), Ids.new(host), {}, {}
  self.id = ("%s:%d:%s"):format(text.utf8(host.hostname), host.pid, self.ids:uuid():sub(1, 4))
  self.events, self.tally, self.shares = Events.new(), Tally.new(), Shares.new(loop)
  self.events:subscribe("log", log_events(self.log))
  self.events:subscribe("tally", self.tally:listeners())
  self.share, self.roles = self.shares:new_share(), options.roles or {}
  for _, role in ipairs(self.roles) do
    if not roles.PARTS[role] then
      errors.raise("usage", "unknown role %s (%s)", text.quote(role), text.suggest(role, roles.PARTS))
    end
  end
  self.generation = errors.check(Generation.load(self, options.app, 1))
  self.app = self.generation.app
  self.spans = Spans.open(self)
  self.tracer = self.spans.tracer
  return self
end

---A variable, or the text of the file that <variable>_FILE names, without the spaces around it.
---@param variable string
---@return string?
function Worker:variable(variable)
  local value, path = self.host.getenv(variable), self.host.getenv(variable .. "_FILE")
  if (value or "") == "" and (path or "") ~= "" then
    local file <close>, reason = io.open(path --[[@as string]], "rb")
    value = file and file:read "a" or errors.raise("invalid", "%s_FILE: %s", variable, reason or "it is a folder")
  end
  value = value and value:gsub("^\xEF\xBB\xBF", ""):match "^%s*(.-)%s*$"
  return value ~= "" and value or nil
end

---@param name string A variable's, less MOONPOST_.
---@return string?
function Worker:setting(name)
  return self:variable("MOONPOST_" .. name) or (self.options.settings or {})[name]
end

---@return string
function Worker:uuid()
  return self.ids:uuid()
end

---The client `moonpost.clients.<name>`, opened on first use.
---@param name string
---@param which? string For a client that can have several servers.
---@return any
function Worker:service(name, which)
  local key = which and name .. " " .. which or name
  self.services[key] = self.services[key] or require("moonpost.clients." .. name).open(self, which)
  return self.services[key]
end

---When a call that starts now should stop waiting for a server.
---@return number
function Worker:deadline()
  return self.loop.now() + (self.options.server_timeout or self.app.server_timeout)
end

---Reads the servers' URLs and sets up the clients, which connect on first use.
---@return moonpost.Worker
function Worker:connect()
  local loop, log, brokers = self.loop, self.log, endpoints.amqp(self:setting "AMQP_URL")
  local owner = ("moonpost %s %s"):format(self.app.name, self.id)
  self.redis_endpoints = endpoints.redis(self:setting "REDIS_URL")
  self.amqp, self.publishing =
    Amqp.new(loop, log, brokers, "consume", owner), Amqp.new(loop, log, brokers, "publish", owner)
  self.holding = Holding.new(self.host, self.app.limits)
  self.amqp.on_weight = roles.bound(self.holding, "add")
  self.ledger = Ledger.new(Redis.new(loop, log, self.redis_endpoints, "ledger"), self.app, loop, log, self.ids)
  self.inventory = Inventory.new(self.ledger)
  self.topology = Topology.new {
    loop = loop,
    log = log,
    amqp = self.amqp,
    inventory = self.inventory,
    app = self.app,
    notes = self.roles[1] ~= nil,
  }
  self.publisher = Publisher.new(loop, self.publishing, {
    prepare = roles.bound(self.topology, "declare"),
    on_refused = roles.bound(self.topology, "repair"),
  }, self.app.limits.unconfirmed)
  self.failures, self.control, self.timeline =
    Failures.new(self.ledger), Control.new(self.ledger), Timeline.new(self.ledger)
  self.events:subscribe("timeline", timeline_events(self.timeline, self.app, self.id))
  self.lines, self.workflows = Lines.new(self.ledger), Workflows.new(self.ledger, self.app.name)
  self.checks = Checks.new {
    app_name = self.app.name,
    log = log,
    publisher = self.publisher,
    wait_queue_for = roles.bound(self.topology, "wait_queue_for"),
  }
  self.producer = Producer.new({
    loop = loop,
    events = self.events,
    ledger = self.ledger,
    failures = self.failures,
    publisher = self.publisher,
    lines = self.lines,
    workflows = self.workflows,
    checks = self.checks,
    refuse_intent = old_workers.intent_guard(loop, self.control, self.ledger.redis.link),
    deadline = function()
      return self:deadline()
    end,
  }, self.app)
  self.presence, self.releases = Presence.new(self), Releases.new(self)
  return self
end

---Consumes a queue, which is declared first if it is one of the app's.
---@param options moonpost.SubscriptionOptions
---@param amqp? moonpost.Amqp The connection for consuming by default.
---@return moonpost.Subscription
function Worker:subscribe(options, amqp)
  local new = Subscription.new({
    loop = self.loop,
    log = self.log,
    amqp = amqp or self.amqp,
    ids = self.ids,
    limits = function()
      return self.app.limits
    end,
    prepare = function(subscription, failures)
      self.topology:declare(failures == 0)
      self.topology.subscriptions[subscription.queue] = subscription
    end,
  }, options)
  self.topology.subscriptions[new.queue] = new
  return new
end

---Adds a part that serves HTTP, which then stops with the worker.
---@param name "admin"|"webhooks"
---@param part moonpost.Admin|moonpost.Webhooks
function Worker:add_listener(name, part)
  self[name], self.part_list[#self.part_list + 1] = part, part
end

---Makes a generation the one that new work runs on.
---@param generation moonpost.Generation
function Worker:adopt(generation)
  local old, app = self.generation, generation.app
  self.generation, self.app = generation, app
  self.publisher.max_bytes = app.limits.unconfirmed
  self.producer:apply(app)
  self.events:subscribe("timeline", timeline_events(self.timeline, app, self.id))
  self.holding:apply(app.limits)
  for _, part in ipairs(self.part_list) do
    if part.apply then
      part:apply(app, generation)
    end
  end
  if old ~= generation then
    old:retire()
    self.releases:replaced(old)
  end
  generation:activate()
end

---@param err moonpost.Error?
local function raise_refusal(err)
  if err and err.code == "refused" then
    error(err, 0)
  end
end

---Looks at intervals, since these waits happen once in a worker's life and span many parts.
---@private
---@param condition fun(): any
---@param seconds number
---@return boolean
function Worker:await(condition, seconds)
  local deadline, pause = self.loop.now() + seconds, 0.001
  while not condition() do
    if self.loop.now() >= deadline then
      return false
    end
    task.wait({}, pause, seconds == math.huge)
    pause = math.min(2 * pause, seconds == math.huge and 10 * LOOK_SECONDS or LOOK_SECONDS)
  end
  return true
end

---Tries each server once and starts the roles. A server that is away is waited for in the background; one that
---refuses our login, our queues or our data makes this raise.
function Worker:start()
  self.publisher:start()
  raise_refusal(select(2, self.topology:declare(true)))
  self:await(function()
    return self.publisher:usable() or self.publisher.link.trouble or not self.amqp.connection
  end, FLUSH_SECONDS)
  raise_refusal(self.publisher.link.trouble)
  local opened, err = self.ledger:open(self.loop.now() + FIRST_TRY_SECONDS, true)
  raise_refusal(err or self.roles[1] and old_workers.refusal(self.control, self.app, self.loop.now()))
  self.started = true
  if self.stopping or not self.roles[1] then
    return
  end
  self.upkeep = roles.start.upkeep(self) --[[@as moonpost.Upkeep]]
  self.part_list[#self.part_list + 1] = self.upkeep
  for _, role in ipairs(self.roles) do
    for _, name in ipairs(roles.PARTS[role]) do
      if not self.parts[name] then
        self.parts[name] = roles.start[name](self)
        self.part_list[#self.part_list + 1] = self.parts[name]
      end
    end
  end
  self:adopt(self.generation)
  self.presence:start(opened)
end

---@return boolean ready Whether both servers are there and every role works.
---@return moonpost.Error? obstacle A refusal that stands in the way.
function Worker:ready()
  local ready = not self.stopping and self.presence.heard and self.amqp.connection ~= nil
  for _, link in ipairs(self:links()) do
    local trouble = link.trouble
    if trouble and trouble.code == "refused" then
      return false, trouble
    end
    ready = ready and (not trouble or trouble.blocked == true)
  end
  for _, part in ipairs(self.part_list) do
    local works, err = true, nil
    if part.ready then
      works, err = part:ready()
    end
    if err and err.code == "refused" then
      return false, err
    end
    ready = ready and works
  end
  return ready == true
end

---Waits, however long a server stays away, until the worker is ready or told to stop.
---@return boolean ready
function Worker:await_ready()
  self:await(function()
    local ready, obstacle = self:ready()
    raise_refusal(obstacle or self.ledger.refusal)
    return ready or self.stopping
  end, math.huge)
  return not self.stopping
end

---@return moonpost.Link[]
function Worker:links()
  return { self.amqp.link, self.publisher.link, self.ledger.redis.link }
end

---Those of `links`, and the ways to the databases, message tables and mail server that it has tried.
---@return moonpost.Link[]
function Worker:all_links()
  local links, others = self:links(), self.parts.tables and self.parts.tables:links() or {}
  for _, name in ipairs(text.keys(self.services)) do
    others[#others + 1] = self.services[name].link
  end
  for _, link in ipairs(others) do
    links[#links + 1] = link.tried and link or nil
  end
  return links
end

---@return boolean idle Whether every part has finished the work that it had.
function Worker:idle()
  for _, part in ipairs(self.part_list) do
    if part.idle and not part:idle() then
      return false
    end
  end
  return true
end

---Stops taking work, lets what is running finish until the app's `shutdown` deadline, and closes the connections.
---Whatever is left is with the broker or in the outbox, and another worker takes it.
function Worker:stop()
  if self.stopping then
    return
  end
  self.stopping = true
  self.releases:drop_canary "the worker is stopping"
  for _, part in ipairs(self.part_list) do
    part:stop()
  end
  local deadline = self.loop.now() + self.app.shutdown
  local function finished()
    local outage = self.ledger.redis.link.trouble or self.publisher.link.trouble
    return self:idle() or (outage and self.shares.running == 0)
  end
  if not self:await(finished, self.app.shutdown) then
    self.log:warn "the shutdown deadline has passed; handlers that still run are given up, free of charge"
    for _, part in ipairs(self.part_list) do
      if part.abort then
        part:abort()
      end
    end
    self:await(finished, 1)
  end
  self.generation:retire()
  self:await(function()
    return self.producer:flushed()
  end, math.max(0.5, math.min(FLUSH_SECONDS, deadline - self.loop.now())))
  self.presence:leave()
  self:await(function()
    return self.spans:flushed()
  end, FLUSH_SECONDS)
  if self.admin then
    self.admin:close()
  end
  if self.webhooks then
    self.webhooks:close()
  end
  for _, name in ipairs(text.keys(self.services)) do
    self.services[name]:close()
  end
  self.ledger.redis:close()
  self.loop:spawn(self.publishing.close, self.publishing)
  self.amqp:close()
  self:await(function()
    return not self.publishing.connection
  end, 1)
end

Worker.__close = Worker.stop

return Worker
