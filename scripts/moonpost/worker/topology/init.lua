-- Declares an app's exchanges, queues and bindings, again on each connection and when something seems to be gone.

local Condition = require "moonpost.async.condition"
local Inventory = require "moonpost.ledger.inventory"
local errors = require "moonpost.errors"
local plan = require "moonpost.worker.topology.plan"
local queues = require "moonpost.message.queues"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local REPAIR_SECONDS, REDIS_SECONDS, NOTE_SECONDS = 0.5, 5, 0.5
-- RabbitMQ waits this long for a quorum queue's leader, and then reports 0 messages and 0 consumers.
local LEADER_SECONDS, RECOUNT_SECONDS = 0.25, 0.05
local NOT_FOUND, PRECONDITION_FAILED = 404, 406

---@class moonpost.Depth
---@field messages integer Those that are ready.
---@field consumers integer
---@field doubtful? boolean The two zeros may only mean that the queue's leader did not answer.

---@class moonpost.Topology
---@field app moonpost.AppSpec
---@field subscriptions table<string, moonpost.Subscription> For each queue, the one that was last made or has last subscribed.
---@field depths table<string, moonpost.Depth> As the last declaration of each queue gave them.
---@field waits table<string, { item: moonpost.InventoryItem, done: moonpost.Condition, ok: true?, err: moonpost.Error? }> The wait queues that exist, or are being declared.
---@field untyped table<string, string> Queues that were made without a type and so got another; with the broker's words.
---@field err? moonpost.Error How the last declaring of the app ended.
---@field package loop moonpost.Loop
---@field package log moonpost.Log
---@field package amqp moonpost.Amqp
---@field package inventory moonpost.Inventory
---@field package noted? table<string, true> Absent in a process without roles, which notes nothing.
---@field package declared_on? moonpost.AmqpConnection
---@field package running? moonpost.Condition
---@field package wanted moonpost.Condition
---@field package maintained? boolean
---@field package stale? boolean
local Topology = {}
Topology.__index = Topology

Topology.plan = plan.of

---@param needs { loop: moonpost.Loop, log: moonpost.Log, amqp: moonpost.Amqp, inventory: moonpost.Inventory, app: moonpost.AppSpec, notes: boolean }
---@return moonpost.Topology
function Topology.new(needs)
  local self = { loop = needs.loop, log = needs.log, amqp = needs.amqp, inventory = needs.inventory, app = needs.app }
  self.waits, self.subscriptions, self.depths, self.untyped, self.wanted = {}, {}, {}, {}, Condition.new()
  self.noted = needs.notes and {} or nil
  return setmetatable(self, Topology)
end

---A quorum queue that is electing its leader is also reported as not found, in other words.
---@param err moonpost.Error?
---@return boolean
function Topology.is_missing(err)
  return err ~= nil and err.reply_code == NOT_FOUND and err.message:find "no %a+ '" ~= nil
end

---@param declaration moonpost.Declaration
---@param err moonpost.Error
---@return moonpost.Error
local function explain(declaration, err)
  if err.code == "unavailable" or (err.reply_code == NOT_FOUND and not Topology.is_missing(err)) then
    return errors.new("unavailable", err.message)
  end
  local advice = ""
  if err.reply_code == PRECONDITION_FAILED and declaration.method ~= "queue.bind" then
    advice = " (it exists with other arguments, and was left as it is: make app.lua match, use another name, "
      .. "or set `declare = false`)"
  elseif err.reply_code == NOT_FOUND then
    advice = " (with `declare = false`, its owner must create it first)"
  end
  return errors.new("refused", ("%s: %s%s"):format(declaration.title, err.message, advice))
end

---@alias moonpost.BrokerCall fun(method: string, fields: table): table?, moonpost.Error?

---Moonpost 0.1 stated no type for a classic queue, so its queues are of the vhost's default type. They stay in use.
---@package
---@param call moonpost.BrokerCall
---@param fields table
---@return table? answer
---@return moonpost.Error?
function Topology:declare_queue(call, fields)
  local name = fields.queue
  local answer, err = call("queue.declare", fields)
  if err and err.reply_code == PRECONDITION_FAILED and fields.arguments["x-queue-type"] == "classic" then
    local arguments = {}
    for key, value in pairs(fields.arguments) do
      arguments[key] = key ~= "x-queue-type" and value or nil
    end
    answer = call("queue.declare", { queue = name, durable = true, arguments = arguments })
    self.untyped[name] = answer and err.message
  elseif answer then
    self.untyped[name] = nil
  end
  self.depths[name] = answer and { messages = answer.message_count, consumers = answer.consumer_count }
  return answer, not answer and err or nil
end

---A queue that is bound fills up, so the inventory must know it even if this worker dies at once. Each item gets one
---try here: while Redis is away, declaring goes on, and a review notes them later.
---@package
---@param declarations moonpost.Declaration[]
function Topology:note(declarations)
  local items = {}
  for _, declaration in ipairs(declarations) do
    local id = declaration.item and declaration.item.kind ~= "wait" and Inventory.id(declaration.item)
    if id and not self.noted[id] then
      items[#items + 1], self.noted[id] = declaration.item, true
    end
  end
  self.inventory:add(items, self.loop.now() + NOTE_SECONDS)
end

---Carries out all of the declarations that the broker allows.
---@param declarations moonpost.Declaration[]
---@param stop_early? boolean
---@return true?
---@return moonpost.Error? err The first refusal, or "unavailable".
function Topology:apply(declarations, stop_early)
  local channel, refusal, binding
  local function call(method, fields)
    local err
    if not channel or channel.closed then
      channel, err = self.amqp:channel(0)
    end
    if not channel then
      return nil, err
    end
    return channel:call(method, fields)
  end
  for _, declaration in ipairs(declarations) do
    if declaration.method == "queue.bind" and self.noted and not (binding or refusal) then
      binding = true
      self:note(declarations)
    end
    local _, failure
    if declaration.method == "queue.declare" then
      _, failure = self:declare_queue(call, declaration.fields)
    else
      _, failure = call(declaration.method, declaration.fields)
    end
    if not channel then
      return nil, failure
    end
    refusal = refusal or (failure and explain(declaration, failure))
    if refusal and (stop_early or refusal.code == "unavailable") then
      break
    end
  end
  if channel then
    channel:close()
  end
  return not refusal or nil, refusal
end

---@package
function Topology:run()
  local running, before = self.running, self.err
  local _, err = self:apply(plan.of(self.app))
  if err and err.code == "refused" and self.maintained and not (before and before.message == err.message) then
    self.log:error(err.message)
  end
  self.declared_on = not (err and err.code == "unavailable") and self.amqp.connection or nil
  self.running, self.err = nil, err
  ---@cast running moonpost.Condition
  running:notify_all()
end

---Declares the running app's topology. Callers that come while that is under way share its result.
---@param trusting? boolean Do nothing if it was declared on this connection.
---@return true?
---@return moonpost.Error?
function Topology:declare(trusting)
  if not (trusting and self.declared_on and not self.declared_on.closed) then
    if not self.running then
      self.running = Condition.new()
      self.loop:spawn(self.run, self)
    end
    self.running:wait()
  end
  return not self.err or nil, self.err
end

---Waits for a declaring that is under way, which may follow an app that a reload has replaced.
function Topology:await_declaring()
  if self.running then
    self.running:wait()
  end
end

---@package
---@param declaration moonpost.Declaration
---@param known table
function Topology:declare_wait_queue(declaration, known)
  local failures = 0
  while true do
    failures, known.ok, known.err = failures + 1, self:apply { declaration }
    if not (known.err and known.err.code == "unavailable" and self.amqp:connected()) then
      break
    end
    self.amqp.link:back_off(failures)
  end
  self.waits[declaration.fields.queue] = known.ok and known or nil
  known.done:notify_all()
  if known.ok then
    self.inventory:add({ known.item }, self.loop.now() + REDIS_SECONDS)
  end
end

---@param target string
---@param seconds number
---@param deadline? number Until when to wait for a broker that is away.
---@return string? name The wait queue that leads to `target`, once it exists.
---@return moonpost.Error?
function Topology:wait_queue_for(target, seconds, deadline)
  local name = queues.wait(target, seconds)
  local known = self.waits[name]
  if not known then
    local declaration = plan.wait_queue(target, seconds)
    known = { done = Condition.new(), item = declaration.item }
    self.waits[name] = known
    self.loop:spawn(function()
      self:declare_wait_queue(declaration, known)
    end)
  end
  if not known.ok then
    known.done:wait(deadline and deadline - self.loop.now())
  end
  if known.ok then
    return name
  end
  return nil, known.err or errors.new("unavailable", "RabbitMQ did not answer in time")
end

---Asks for everything to be declared again soon, since something seems to be gone.
function Topology:repair()
  self.stale, self.waits = true, {}
  self.wanted:notify()
end

---Carries out what `repair` asks for, as long as the worker runs.
function Topology:maintain()
  self.maintained = true
  while self.amqp:connected() do
    if not self.stale then
      self.wanted:wait()
    end
    self.stale = false
    self:declare()
    task.wait({}, REPAIR_SECONDS, true)
  end
end

---@param name string
---@param consumed? boolean The caller knows that the queue has a consumer, which makes a count of none doubtful.
---@return moonpost.Depth?
---@return moonpost.Error?
function Topology:depth(name, consumed)
  local channel <close>, err = self.amqp:channel(0)
  if not channel then
    return nil, err
  end
  local function count()
    local asked_at = self.loop.now()
    local answer, refusal = channel:call("queue.declare", { queue = name, passive = true })
    local depth = answer and { messages = answer.message_count, consumers = answer.consumer_count }
    if depth and depth.messages == 0 and depth.consumers == 0 then
      depth.doubtful = consumed or self.loop.now() - asked_at >= LEADER_SECONDS or nil
    end
    return depth, refusal
  end
  local depth, refusal = count()
  if depth and depth.doubtful then
    task.sleep(RECOUNT_SECONDS)
    return count()
  end
  return depth, refusal
end

---Asks to consume with an argument that only a stream takes, and without the prefetch that a stream insists on. So every
---kind of queue refuses, each in its own words, and nothing is delivered.
---@param app moonpost.AppSpec
---@return moonpost.Error? refusal If a consumer's queue is a stream.
function Topology:refuse_streams(app)
  for _, name in ipairs(text.keys(app.consumers)) do
    local consumer = app.consumers[name]
    local is_stream = (consumer.arguments or {})["x-queue-type"] == "stream"
    local channel <close> = not consumer.declare and self.amqp:channel(0) or nil
    if channel then
      local _, err =
        channel:call("basic.consume", { queue = consumer.queue, arguments = { ["x-stream-offset"] = "next" } })
      is_stream = err ~= nil and err.message:find "prefetch count is not set" ~= nil
    end
    if is_stream then
      local message = "consumer %s: queue %s is a stream, which forgets a consumer's place and so would skip messages "
        .. "(bind a quorum or classic queue to the same exchange)"
      return errors.new("refused", message:format(name, consumer.queue))
    end
  end
  return nil
end

return Topology
