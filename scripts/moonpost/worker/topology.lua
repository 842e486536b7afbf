-- The exchanges, queues and bindings that an app needs: their names, their arguments, and keeping them declared.

local Condition = require "moonpost.async.condition"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local queues = require "moonpost.message.queues"
local text = require "moonpost.text"

-- RabbitMQ 4 drops a quorum message after 21 deliveries. -1 lifts that there, but drops after one on 3.10.
local DELIVERY_LIMIT = 2000000000
local REVIEW_SECONDS, REPAIR_SECONDS = 10, 0.5
local NOT_FOUND, PRECONDITION_FAILED = 404, 406

---@class moonpost.Declaration
---@field method string
---@field fields table
---@field title string

---@class moonpost.Topology
---@field subscriptions table<string, moonpost.Subscription> The one that last subscribed to each queue.
---@field package worker moonpost.Worker
---@field package declared_on? moonpost.AmqpConnection
---@field package waits table<string, table> The wait queues that exist, or are being declared.
---@field package unwanted moonpost.Declaration[]
---@field package running? moonpost.Condition
---@field package err? moonpost.Error
---@field package wanted moonpost.Condition
---@field package stale? boolean
local Topology = {}
Topology.__index = Topology

---@param name string
---@param queue_type string
---@param extra? table
---@return moonpost.Declaration
local function queue(name, queue_type, extra)
  local arguments = queue_type == "quorum" and { ["x-queue-type"] = "quorum", ["x-delivery-limit"] = DELIVERY_LIMIT }
    or {}
  for key, value in pairs(extra or {}) do
    arguments[key] = value
  end
  local fields = { queue = name, durable = true, arguments = arguments }
  return { method = "queue.declare", fields = fields, title = "queue " .. name }
end

---Always a quorum queue, since only those dead-letter at least once; and only with `reject-publish`.
---@param target string
---@param seconds number
---@return moonpost.Declaration
local function wait_queue(target, seconds)
  return queue(queues.wait(target, seconds), "quorum", {
    ["x-message-ttl"] = duration.milliseconds(seconds),
    ["x-dead-letter-exchange"] = "",
    ["x-dead-letter-routing-key"] = target,
    ["x-dead-letter-strategy"] = "at-least-once",
    ["x-overflow"] = "reject-publish",
  })
end

---@param method string
---@param consumer moonpost.ConsumerSpec
---@param pattern string
---@return moonpost.Declaration
local function binding(method, consumer, pattern)
  return {
    method = method,
    fields = { queue = consumer.queue, exchange = consumer.exchange, routing_key = pattern },
    title = ("binding %s -> %s (%s)"):format(consumer.exchange, consumer.queue, pattern),
  }
end

---@param app moonpost.AppSpec
---@param with_waits? boolean Workers declare a wait queue on first use, as each costs the broker a Raft group.
---@return moonpost.Declaration[] plan Bindings come last, so that a refused queue leaves the routing as it was.
function Topology.plan(app, with_waits)
  local plan, bindings, seen = {}, {}, {}
  local function add(declaration)
    if not seen[declaration.title] then
      seen[declaration.title], plan[#plan + 1] = true, declaration
    end
  end
  local function add_waits(target, waits)
    for _, seconds in ipairs(with_waits and waits or {}) do
      if seconds > 0 then
        add(wait_queue(target, seconds))
      end
    end
  end
  for _, name in ipairs(text.keys(app.exchanges)) do
    local exchange = app.exchanges[name]
    local fields = { exchange = name, type = exchange.type, durable = true, passive = not exchange.declare }
    add { method = "exchange.declare", fields = fields, title = "exchange " .. name }
  end
  for index, purpose in ipairs(queues.OWN) do
    if index == 1 or app.checked then
      add(queue(queues.name(app.name, purpose), app.queue_type))
    end
  end
  for _, name in ipairs(text.keys(app.routes)) do
    add_waits(queues.name(app.name, "checks"), app.routes[name].check_after)
  end
  for _, name in ipairs(text.keys(app.consumers)) do
    local consumer = app.consumers[name]
    local declaration = queue(consumer.queue, consumer.queue_type, consumer.arguments)
    declaration.fields.passive = not consumer.declare
    add(declaration)
    add_waits(consumer.queue, consumer.retry)
    for _, pattern in ipairs(consumer.bind) do
      bindings[#bindings + 1] = binding("queue.bind", consumer, pattern)
    end
  end
  return table.move(bindings, 1, #bindings, #plan + 1, plan)
end

---The bindings that a changed consumer no longer wants. A removed consumer's queue stays bound.
---@param old moonpost.AppSpec
---@param new moonpost.AppSpec
---@return moonpost.Declaration[]
function Topology.leftovers(old, new)
  local kept, plan = {}, {}
  for _, declaration in ipairs(Topology.plan(new)) do
    kept[declaration.title] = true
  end
  for _, name in ipairs(text.keys(old.consumers)) do
    local consumer = old.consumers[name]
    for _, pattern in ipairs(kept["queue " .. consumer.queue] and consumer.bind or {}) do
      local unbind = binding("queue.unbind", consumer, pattern)
      plan[#plan + 1] = not kept[unbind.title] and unbind or nil
    end
  end
  return plan
end

---@param worker moonpost.Worker
---@return moonpost.Topology
function Topology.new(worker)
  return setmetatable(
    { worker = worker, waits = {}, subscriptions = {}, unwanted = {}, wanted = Condition.new() },
    Topology
  )
end

---@param declaration moonpost.Declaration
---@param err moonpost.Error
---@return moonpost.Error
local function explain(declaration, err)
  -- A quorum queue that is electing its leader is also reported as not found.
  if err.code == "unavailable" or (err.reply_code == NOT_FOUND and not err.message:find "no %a+ '") then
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

---Carries out all of a plan that the broker allows.
---@param plan moonpost.Declaration[]
---@param stop_early? boolean
---@return true?
---@return moonpost.Error? err The first refusal, or "unavailable".
function Topology:apply(plan, stop_early)
  local channel, err, refusal
  for _, declaration in ipairs(plan) do
    if not channel or channel.closed then
      channel, err = self.worker.amqp:channel(0)
      if not channel then
        return nil, err
      end
    end
    local subscription = self.subscriptions[declaration.fields.queue]
    local consuming = subscription and subscription:taking()
    local answer, failure = channel:call(declaration.method, declaration.fields)
    -- RabbitMQ 3.10 may send no cancel for a quorum queue that is deleted and declared again at once.
    if consuming and answer and answer.consumer_count == 0 and subscription:taking() then
      subscription:cancelled()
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
  local running, worker, before = self.running, self.worker, self.err
  local plan, unwanted, wanted = Topology.plan(worker.app), self.unwanted, {}
  for _, declaration in ipairs(plan) do
    wanted[declaration.title] = true
  end
  for _, unbind in ipairs(unwanted) do
    plan[#plan + 1] = not wanted[unbind.title] and unbind or nil
  end
  local _, err = self:apply(plan)
  self.unwanted = err and err.code == "unavailable" and unwanted or {}
  if err and err.code == "refused" and worker.started and not (before and before.message == err.message) then
    worker.log:error(err.message)
  end
  self.declared_on = not (err and err.code == "unavailable") and worker.amqp.connection or nil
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
      self.worker.loop:spawn(self.run, self)
    end
    self.running:wait()
  end
  return not self.err or nil, self.err
end

---Removes bindings that the app no longer has: now, or once the broker is back.
---@param plan moonpost.Declaration[]
function Topology:drop(plan)
  -- A declaring that is under way follows the old app, and would put them back.
  while self.running do
    self.running:wait()
  end
  table.move(plan, 1, #plan, #self.unwanted + 1, self.unwanted)
  if self.unwanted[1] then
    self:declare()
  end
end

---@param target string
---@param seconds number
---@param deadline? number Until when to wait for a broker that is away.
---@return string? name The wait queue that leads to `target`, once it exists.
---@return moonpost.Error?
function Topology:wait_queue_for(target, seconds, deadline)
  local name, worker = queues.wait(target, seconds), self.worker
  local known = self.waits[name]
  if not known then
    known = { done = Condition.new() }
    self.waits[name] = known
    worker.loop:spawn(function()
      local failures = 0
      while true do
        failures, known.ok, known.err = failures + 1, self:apply { wait_queue(target, seconds) }
        if not (known.err and known.err.code == "unavailable" and worker.amqp:connected()) then
          break
        end
        worker.amqp.link:back_off(failures)
      end
      self.waits[name] = known.ok and known or nil
      known.done:notify_all()
    end)
  end
  if not known.ok then
    known.done:wait(deadline and deadline - worker.loop.now())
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

---Puts back what an operator removes. A lost binding shows in no other way, so it also looks at intervals.
function Topology:maintain()
  local idle = Condition.new()
  while self.worker.amqp:connected() do
    if not self.stale then
      self.wanted:wait(REVIEW_SECONDS, true)
    end
    self.stale = false
    if not self.worker.stopping then
      self:declare()
    end
    idle:wait(REPAIR_SECONDS, true)
  end
end

---@param name string
---@return { messages: integer, consumers: integer }? depth
---@return moonpost.Error?
function Topology:depth(name)
  local channel <close>, err = self.worker.amqp:channel(0)
  if not channel then
    return nil, err
  end
  local answer, refusal = channel:call("queue.declare", { queue = name, passive = true })
  return answer and { messages = answer.message_count, consumers = answer.consumer_count }, refusal
end

return Topology
