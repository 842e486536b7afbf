-- The `t` of a spec: what it can do to a running app, and ask about it.

local Collector = require "moonpost.testing.collector"
local Crashes = require "moonpost.testing.crashes"
local Envelope = require "moonpost.message.envelope"
local Fleet = require "moonpost.testing.fleet"
local Inspector = require "moonpost.testing.inspector"
local Stubs = require "moonpost.testing.stubs"
local errors = require "moonpost.errors"
local failed_store = require "moonpost.operations.failures"
local foreign = require "moonpost.testing.foreign"
local guard = require "moonpost.app.guard"
local handling = require "moonpost.testing.handling"
local keys = require "moonpost.operations.keys"
local list = require "moonpost.testing.list"
local moonpost = require "moonpost"
local outgoing = require "moonpost.message.outgoing"
local releases = require "moonpost.testing.releases"
local reload = require "moonpost.worker.reload"
local schema = require "moonpost.app.schema"
local text = require "moonpost.text"
local waiting = require "moonpost.operations.waiting"
local webhook = require "moonpost.testing.webhook"

-- Longer than the clients' longest backoff.
local RECONNECT_SECONDS = 10

---@class moonpost.testing.FailedFilter
---@field status? "failed"|"replaying"|"success"|"all" The first two by default.
---@field consumer? string A consumer, or a route.
---@field error? string Text that the error holds, in any case.

local STATUSES = { failed = { "failed" }, replaying = { "replaying" }, success = { "success" } }
local check_filter = schema.record {
  status = { schema.choice("failed", "replaying", "success", "all") },
  consumer = { schema.of_type "string" },
  error = { schema.of_type "string" },
}
local check_replay = schema.record { step = { schema.choice("happened", "rerun") }, body = { schema.of_type "string" } }
local check_undo = schema.record { step = { schema.choice("happened", "rerun") } }
local check_cancel = schema.record { undo = { schema.of_type "boolean" } }

---@class moonpost.testing.Kit
---@field http moonpost.testing.Http
---@field mail moonpost.testing.Mail
---@field sql moonpost.testing.Sql|moonpost.testing.RealSql
---@field redis moonpost.testing.Redis
---@field broker moonpost.testing.Broker
---@field logs moonpost.testing.LogEntry[] What the workers have logged, oldest first.
---@field state table The first worker's `moonpost.state`.
---@field world moonpost.testing.World
---@field fleet moonpost.testing.Fleet
---@field private stubs moonpost.testing.Stubs
---@field private inspector moonpost.testing.Inspector
---@field private collector? moonpost.testing.Collector
---@field private crashes moonpost.testing.Crashes
---@field private companions moonpost.testing.Kit[]
---@field private last_worker moonpost.Worker
---@field private real? moonpost.testing.RealSql The database that ends with it.
---@field private followed? moonpost.testing.Followed
---@field private stopped? boolean
local Kit = {}

---@private
function Kit:__index(key)
  return key == "state" and self:worker().state or Kit[key]
end

---@param world moonpost.testing.World
---@param options moonpost.testing.Options Checked, and with the defaults.
---@return moonpost.testing.Kit
function Kit.new(world, options)
  local first, env = options.beside, options.env or {}
  local stubs = first and first.stubs or Stubs.new(world, options.sql --[[@as any]])
  local redis = world:redis("redis-" .. #text.keys(world.servers))
  local self = setmetatable({
    world = world,
    stubs = stubs,
    http = stubs.bindings.http,
    mail = stubs.bindings.mail,
    sql = stubs.bindings.sql,
    redis = redis,
    broker = world:broker(),
    inspector = Inspector.new(redis),
    crashes = Crashes.new(),
    collector = options.spans and Collector.open(stubs, env) or nil,
    companions = {},
    real = options.sql and stubs.bindings.sql,
  }, Kit)
  local real = self.sql --[[@as moonpost.testing.RealSql]]
  env.MOONPOST_AMQP_URL, env.MOONPOST_REDIS_URL = self.broker.url, redis.url
  self.fleet = Fleet.new(world, {
    app = options.app,
    roles = options.roles,
    env = env,
    bindings = stubs.bindings,
    connected = real.prepare and function(member)
      real:prepare(member.worker.app, env)
    end,
    observer = function(member, event, consumer, delivery, detail)
      self.inspector:note(event, consumer, delivery, detail)
      if self.followed then
        handling.follow(self.followed, event, delivery)
      end
      self.crashes:trigger(event, delivery, detail, function()
        self.fleet:crash(member)
      end)
    end,
  })
  self.logs = self.fleet.logs
  for place = 1, options.workers do
    self.fleet:start(place)
  end
  local started, err = pcall(self.act, self, self.await_workers, self)
  if not started then
    local _ <close> = self.real
    error(err, 0)
  end
  self:worker()
  if first then
    table.insert(first.companions, self)
  end
  return self
end

---The first worker, or its predecessor while it loads.
---@private
---@return moonpost.Worker
function Kit:worker()
  self.last_worker = self.fleet.members[1].worker or self.last_worker
  return self.last_worker
end

---Runs the world through `fn`. I/O that had no stub meanwhile is raised, and first, since it explains what else failed.
---@private
---@param fn function
---@param ... any
---@return any ...
function Kit:act(fn, ...)
  if self.stopped then
    errors.raise("invalid", "this app has been stopped with t:stop()")
  end
  local outcome = table.pack(pcall(fn, ...))
  self.stubs:verify()
  if not outcome[1] then
    error(outcome[2], 0)
  end
  return table.unpack(outcome, 2, outcome.n)
end

---@private
function Kit:await_workers()
  self.fleet:await(self.redis.running and self.broker.running and RECONNECT_SECONDS or 0)
end

---Does what is due, and then calls `fn` in the first worker. What `fn` sets off is left for the next step of the spec.
---@private
---@param fn fun(worker: moonpost.Worker): ...
---@return any ...
function Kit:call(fn)
  return self:act(self.fleet.call, self.fleet, 1, fn)
end

---Runs a function with the public API, as `moonpost exec` would. The clock moves while it waits.
---@param fn fun(): any
---@return any ... What it returned. What it raises is raised here.
function Kit:run(fn)
  schema.callable(fn, "t:run")
  return self:call(function(worker)
    local ok, result = guard.call({ worker = worker, generation = worker.generation, pinned = true }, function()
      return table.pack(fn())
    end)
    if not ok then
      error(result.value, 0)
    end
    return table.unpack(result, 1, result.n)
  end)
end

---`moonpost.send`. It returns once the message is accepted, before any handler has seen it.
---@param route string
---@param data any
---@param options? moonpost.SendOptions
---@return string id
function Kit:send(route, data, options)
  return self:run(function()
    return moonpost.send(route, data, options)
  end)
end

---Publishes as a client that knows nothing of Moonpost. It raises if no queue takes the message.
---@param message moonpost.testing.Foreign
---@return string? id
function Kit:publish(message)
  return self:act(foreign.publish, self.broker, message)
end

---Posts to a webhook of the first worker. It returns with the answer, before any handler has seen the message.
---@param name string
---@param request? moonpost.testing.WebhookPost
---@return moonpost.testing.WebhookReply
function Kit:webhook(name, request)
  return self:call(function(worker)
    return webhook(worker, name, request)
  end)
end

---Starts consumers that stand in for other apps': they take a route's messages, and send its expected receipts.
---@param route string
function Kit:stand_in(route)
  local app = self:worker().app
  for _, other in ipairs(foreign.apps(app, outgoing.route(app, route))) do
    Kit.new(self.world, { app = other, roles = { "consumer" }, workers = 1, beside = self })
  end
end

---Does all that is due now.
function Kit:drain()
  self:advance "0s"
end

---Moves the clock, and does all that falls due on the way.
---@param span moonpost.Duration
function Kit:advance(span)
  local seconds = schema.duration "0s"(span, "t:advance")
  self:act(self.world.advance, self.world, seconds)
end

---@return number time The virtual clock, in Unix seconds.
function Kit:time()
  return self.world.epoch + self.world.now
end

---@private
---@param name string
---@return string
function Kit:consumer(name)
  local consumers = self:worker().app.consumers
  if not consumers[name] then
    errors.raise("invalid", "unknown consumer %s (%s)", text.quote(name), text.suggest(name, consumers))
  end
  return name
end

---What has become of a message for one consumer.
---@param consumer string
---@param id string|integer
---@param routing_key? string Needed only if the id came under several.
---@return moonpost.testing.Outcome
function Kit:outcome(consumer, id, routing_key)
  local worker = self:worker()
  return self.inspector:outcome(worker, self:consumer(consumer), outgoing.id(worker.app, id), routing_key)
end

---Gives one consumer a message, and moves the clock until its first attempt has ended.
---@param consumer string
---@param message moonpost.testing.Handled
---@return moonpost.testing.Outcome
function Kit:handle(consumer, message)
  local spec = self:worker().app.consumers[self:consumer(consumer)]
  local followed = self:call(function(worker)
    self.followed = handling.deliver(worker, self.broker, spec, message)
    return self.followed
  end)
  local patience = spec.timeout + (spec.batch and spec.batch.wait or 0) + RECONNECT_SECONDS
  self:act(self.world.advance, self.world, patience, function()
    return followed.ended
  end)
  self.followed = nil
  return self.inspector:outcome(self:worker(), consumer, followed.id or "", followed.message.routing_key)
end

---@private
---@param route any Its name, exchange and routing key.
---@return moonpost.testing.Sent[]
function Kit:published(route)
  local ours = list.filter(self.broker.published, function(publish)
    return self.fleet.machines[publish.machine]
  end)
  return Inspector.sent(self:worker().app, route, ours, self.world.epoch)
end

---The messages that the app has published on a route, oldest first.
---@param route string
---@return moonpost.testing.Sent[]
function Kit:sent(route)
  return self:published(outgoing.route(self:worker().app, route))
end

---What the app has answered to the callers that named this `reply_to`, oldest first. No such queue need exist.
---@param reply_to string
---@return moonpost.testing.Sent[]
function Kit:replies(reply_to)
  local queue = schema.text(1, 255)(reply_to, "t:replies")
  return self:published { name = Envelope.REPLY, exchange = "", routing_key = queue }
end

---The spans that have ended, in that order. It first does all that is due.
---@return moonpost.testing.Span[]
function Kit:spans()
  local collector = self.collector or errors.raise("invalid", "t:spans() needs testing.start { spans = true }")
  self:drain()
  return list.copy(collector.spans)
end

---The records of the failed store that are not resolved, oldest first.
---@param filter? moonpost.testing.FailedFilter
---@return moonpost.Failure[]
function Kit:failed(filter)
  local query = check_filter(filter or {}, "t:failed")
  query.statuses = STATUSES[query.status] or (not query.status and { "failed", "replaying" } or nil)
  return self.inspector:failures(self:worker(), query)
end

---@private
---@param owner string
---@param id string|integer
---@param action fun(worker: moonpost.Worker, record: moonpost.FailureRecord): true?, moonpost.Error?
function Kit:resolve(owner, id, action)
  self:call(function(worker)
    id = outgoing.id(worker.app, id)
    local records = list.filter(worker.failures:find(id, worker:deadline()), function(record)
      return (record.consumer or record.route) == owner
    end)
    if not records[1] then
      errors.raise(
        "invalid",
        "the failed store has no message %s of %s (see t:failed())",
        text.quote(id),
        text.quote(owner)
      )
    end
    for _, record in ipairs(records) do
      local _, err = action(worker, record)
      if err then
        errors.raise(err.code, "message %s of %s: %s", text.quote(id), text.quote(owner), err.message)
      end
    end
  end)
end

---`moonpost failed replay`. The handler runs at the next step of the spec.
---@param owner string A consumer; or a route, for a send that failed.
---@param id string|integer
---@param options? { step?: "happened"|"rerun", body?: string } What to take an uncertain step for; a corrected body.
function Kit:replay(owner, id, options)
  local given = check_replay(options or {}, "t:replay")
  self:resolve(owner, id, function(worker, record)
    return failed_store.replay(worker, record, given.step, false, given.body)
  end)
end

---`moonpost failed undo`. The undos run at the next step of the spec.
---@param consumer string
---@param id string|integer
---@param options? { step?: "happened"|"rerun" } What to take an uncertain step for.
function Kit:undo(consumer, id, options)
  local given = check_undo(options or {}, "t:undo")
  self:resolve(consumer, id, function(worker, record)
    return failed_store.undo(worker, record, given.step)
  end)
end

---@private
---@param consumer string
---@param id string|integer
---@param action "wake"|"cancel"|"undo"
function Kit:interrupt(consumer, id, action)
  self:call(function(worker)
    local found = waiting.find(worker, outgoing.id(worker.app, id), { consumer = consumer })
    if not found[1] then
      errors.raise("invalid", "no message %s of %s waits (see t:outcome)", text.quote(id), text.quote(consumer))
    end
    for _, waiter in ipairs(found) do
      errors.check(waiting.interrupt(worker, waiter, action, waiting.served(worker)))
    end
  end)
end

---`moonpost waiting wake`: ends a message's wait as if its time were up. It goes on at the next step of the spec.
---@param consumer string
---@param id string|integer
function Kit:wake(consumer, id)
  self:interrupt(consumer, id, "wake")
end

---`moonpost waiting cancel`. The message ends at the next step of the spec.
---@param consumer string
---@param id string|integer
---@param options? { undo?: boolean } Whether its undos are called.
function Kit:cancel(consumer, id, options)
  self:interrupt(consumer, id, check_cancel(options or {}, "t:cancel").undo and "undo" or "cancel")
end

---`moonpost failed discard`.
---@param owner string A consumer, or a route.
---@param id string|integer
function Kit:discard(owner, id)
  self:resolve(owner, id, failed_store.discard)
end

---`moonpost keys release`. It raises if no failure holds the key.
---@param consumer string
---@param key string|integer
function Kit:release(consumer, key)
  self:call(function(worker)
    keys.release(worker, self:consumer(consumer), outgoing.key(key))
  end)
end

---@private
---@param name string
---@return { down: fun(self: any), up: fun(self: any) }
function Kit:server(name)
  local servers = { redis = self.redis, rabbitmq = self.broker, amqp = self.broker, sql = self.sql }
  return servers[name]
    or errors.raise("invalid", "unknown server %s (%s)", text.quote(name), text.suggest(name, servers))
end

---Closes a server's connections and refuses new ones. It keeps its data.
---@param name "redis"|"rabbitmq"|"amqp"|"sql"
function Kit:down(name)
  self:act(self:server(name).down, self:server(name))
end

---Ends an outage, and moves the clock by the few seconds that the workers take to reconnect.
---@param name "redis"|"rabbitmq"|"amqp"|"sql"
function Kit:up(name)
  self:server(name):up()
  self:act(self.await_workers, self)
end

---Kills the worker that next reaches a place in a handler; without a place, kills every worker now. A new worker
---starts at once, and gets the message when its lease has run out.
---@param place? moonpost.testing.CrashOptions
function Kit:crash(place)
  if place ~= nil then
    local _ = type(place) == "table" and place.consumer and self:consumer(place.consumer)
    return self.crashes:order(place)
  end
  self:act(function()
    for _, member in ipairs(self.fleet.members) do
      self.fleet:crash(member)
    end
    self:await_workers()
  end)
end

---Reloads the app in every worker. It raises if they refuse it, and the old code then stays.
---@param app? string|table Another app in place of the first.
function Kit:reload(app)
  local options = self.fleet.options
  local source = app or options.app
  for place in ipairs(self.fleet.members) do
    self:act(self.fleet.call, self.fleet, place, function(worker)
      worker.options.app = source
      local ok, err = reload.run(worker)
      worker.options.app = ok and source or options.app
      errors.check(ok, err)
    end)
  end
  options.app = source
end

---Starts `moonpost reload --canary`, and returns once every worker runs it. It raises if they refuse it.
---@param app? string|table Another app in place of the first.
---@param options? { share?: string, span?: moonpost.Duration } "10%" and "2m" by default.
---@return moonpost.testing.Canary
function Kit:canary(app, options)
  return self:act(releases.canary, self.world, self.fleet, self:worker().app.name, app, options or {})
end

---`moonpost rollback`. It raises if a worker refuses.
function Kit:rollback()
  self:act(releases.rollback, self.world, self.fleet, self:worker().app.name)
end

---Ends the app and those started beside it. It raises for I/O that had no stub, and for a crash that never came.
function Kit:stop()
  if self.stopped then
    return
  end
  self.stopped = true
  local _ <close> = self.real
  self.fleet:kill()
  for _, companion in ipairs(self.companions) do
    companion:stop()
  end
  self.stubs:verify()
  local missed = self.crashes:missed()
  if missed then
    errors.raise("invalid", "t:crash had no effect, since no worker reached %s", missed)
  end
end

return Kit
