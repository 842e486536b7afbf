-- Fills a history from the edges of a worker: what handlers are given and do, what `send` answers, and what Redis runs.
--
-- A handler that succeeds is made to stage one more write, which names its call. Redis running that write is the commit.

local History = require "moonpost.simulation.history"
local commands = require "moonpost.clients.redis.commands"
local errors = require "moonpost.errors"
local guard = require "moonpost.app.guard"
local text = require "moonpost.text"

-- A wait for a server that is longer than this is the server's fault.
local STUCK_SECONDS = 1

---@class moonpost.simulation.Taps
---@field private history moonpost.simulation.History
---@field private trace moonpost.simulation.Trace
---@field private world moonpost.testing.World
---@field private minted table<string, integer> The moment at which each token was made.
---@field private calls table<moonpost.Attempt, moonpost.simulation.Call>
local Taps = {}
Taps.__index = Taps

Taps.WITNESS = "moonpost-simulation:commit"

---@param world moonpost.testing.World
---@param history moonpost.simulation.History
---@param trace moonpost.simulation.Trace
---@return moonpost.simulation.Taps
function Taps.new(world, history, trace)
  return setmetatable({ world = world, history = history, trace = trace, minted = {}, calls = {} }, Taps)
end

---@param callback fun(_: any, err: any)
---@return table closer
local function on_close(callback)
  return setmetatable({}, { __close = callback })
end

---@param value any
---@return boolean outage Whether it says that RabbitMQ or Redis was away.
local function is_outage(value)
  return errors.is(value)
    and value.code == "unavailable"
    and (text.starts(value.message, "Redis") or text.starts(value.message, "RabbitMQ"))
end

---@private
---@param call moonpost.simulation.Call
---@param msg any
---@param who string
function Taps:tap_steps(call, msg, who)
  local step, story = msg.step, call.story
  function msg.step(_, name, fn, options)
    local function watched(key)
      local run = { call = call, name = name, once = options and options.once or false, key = key }
      story.steps[#story.steps + 1] = run
      self.trace:add(who, "%s runs step %s of %s", story.consumer, name, story.id)
      local _ <close> = on_close(function(_, err)
        run.failed = run.failed or err ~= nil
      end)
      local result, err = fn(key)
      run.failed = result == false or (result == nil and err ~= nil)
      return result, err
    end
    local result = step(msg, name, type(fn) == "function" and watched or fn, options)
    story.finished[name] = story.finished[name] or self.history:moment()
    return result
  end
end

---@private
---@param call moonpost.simulation.Call
---@param msg any
function Taps:tap_staging(call, msg)
  local write, send = msg.write, msg.send
  function msg.write(_, ...)
    write(msg, ...)
    call.writes[#call.writes + 1] = History.command(commands.words(...))
  end
  function msg.send(_, route, data, options)
    local id = send(msg, route, data, options)
    local staged = self.history:send(route, id)
    staged.withheld, call.sends[#call.sends + 1] = "the attempt that staged it did not commit", staged
    return id
  end
end

---@private
---@param consumer string
---@param handler function
---@return function handler
function Taps:handler(consumer, handler)
  return function(msg)
    local attempt, write = assert(guard.scope().attempt), msg.write
    local story, who = self.history:story(consumer, msg.routing_key, msg.id), attempt.worker.host.hostname
    local call, succeeded, failure =
      self.history:call(story, msg.attempt, self.minted[attempt.delivery.token]), false, nil
    self.calls[attempt] = call
    self:tap_staging(call, msg)
    self:tap_steps(call, msg, who)
    self.trace:add(who, "%s begins attempt %d of %s", consumer, msg.attempt, story.id)
    local _ <close> = on_close(function(_, fault)
      local cause = attempt.stopped or failure or (type(fault) == "table" and fault.value) ---@type any
      local code = errors.is(cause) and cause.code
      local excused = is_outage(cause) or code == "interrupted" or (code == "timeout" and call.stuck)
      story.charges = story.charges + ((succeeded or excused) and 0 or 1)
    end)
    local result, err = handler(msg)
    succeeded, failure = not (result == false or (result == nil and err ~= nil)), err
    if succeeded then
      write(msg, "SET", Taps.WITNESS, call.number)
    end
    return result, err
  end
end

---@private
---@param app moonpost.AppSpec
function Taps:tap_app(app)
  for name, spec in pairs(app.consumers) do
    local identify = spec.id
    spec.handler = self:handler(name, spec.handler)
    spec.id = identify
      and function(msg)
        local identity, err = identify(msg)
        if type(identity) == "string" or type(identity) == "number" then
          local spelled = type(identity) == "number" and math.tointeger(identity) or identity
          self.history:name(name, msg.routing_key, msg.id or "", tostring(spelled))
        end
        return identity, err
      end
  end
end

---@private
---@param worker any
function Taps:tap_sends(worker)
  local producer, outbox, world = worker.producer, worker.producer.outbox, self.world
  local send, cancel = producer.send, outbox.cancel
  function producer.send(_, envelope, confirm)
    local noted, call, since =
      self.history:send(envelope.route, envelope.id), self.calls[guard.scope().attempt], world.now
    local _ <close> = call and on_close(function()
      call.stuck = world.now - since > STUCK_SECONDS
    end)
    noted.offered = true
    local accepted, err = send(producer, envelope, confirm)
    noted.accepted = noted.accepted or accepted
    self.trace:add(worker.host.hostname, "send of %s on %s: %s", noted.id, noted.route, err or "accepted")
    return accepted, err
  end
  function outbox.cancel(_, route, id, deadline)
    self.history:send(route, id).cancelled = true
    return cancel(outbox, route, id, deadline)
  end
end

---For a worker that is connected and has not started.
---@param worker any
function Taps:tap_worker(worker)
  local adopt, token = worker.adopt, worker.ids.token
  function worker.adopt(_, generation)
    self:tap_app(generation.app)
    adopt(worker, generation)
  end
  function worker.ids.token(ids)
    local made = token(ids)
    self.minted[made] = self.history:moment()
    return made
  end
  self:tap_sends(worker)
end

---@param redis moonpost.testing.Redis
function Taps:tap_redis(redis)
  local history = self.history
  function redis.monitor(words, _, scripted)
    local key = scripted and words[2]
    if key == Taps.WITNESS then
      local call = history.calls[tonumber(words[3])]
      History.commit(call, redis:milliseconds() / 1000)
      self.trace:add("redis", "commits %s for %s", call.story.id, call.story.consumer)
    elseif key and not key:find "^{[^}]*:%d+}:" then
      local command = History.command(words)
      history.applied[command] = (history.applied[command] or 0) + 1
    end
  end
end

return Taps
