-- `moonpost.request`: a send whose caller waits for the handler's `msg:reply`.

local content = require "moonpost.message.body"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local native = require "moonpost.native"
local outage = require "moonpost.app.outage"
local outgoing = require "moonpost.message.outgoing"
local queues = require "moonpost.message.queues"
local running = require "moonpost.api.running"
local schema = require "moonpost.app.schema"
local sending = require "moonpost.api.sending"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

-- What a string is sent as.
local AS_IT_IS = { ["text/plain"] = true, ["application/octet-stream"] = true }

local check_options = schema.record {
  timeout = { schema.duration("1ms", "1d"), default = "30s" },
  headers = { schema.of_type "table" },
  key = { outgoing.key },
}

---@param reply moonpost.Delivery
---@param limits moonpost.Limits
---@return any data
local function data_of(reply, limits)
  if AS_IT_IS[native.amqp.decode_properties(reply.properties, false, 255).content_type] then
    return reply.body
  end
  local data, reason = content.decode(reply.body, reply.properties, limits)
  return reason and errors.raise("invalid", "moonpost.request: the reply cannot be read: %s", reason) or data
end

---Sends a message, and waits in this process for its reply. After a timeout the message may still be handled.
---@param route string
---@param data any
---@param options? { timeout?: moonpost.Duration, headers?: table<string, any>, key?: string|integer } 30s by default.
---@return any reply A string as it was given, and anything else as it comes back from JSON.
return function(route, data, options)
  local scope, worker = running "moonpost.request"
  local given = check_options(options or {}, "moonpost.request: options")
  local deadline = worker.loop.now() + given.timeout
  local requests = worker:service("requests", queues.replies(worker.app.name, worker.id)) --[[@as moonpost.Requests]]
  local _ <close> = outage.watch(scope, worker.amqp.link)
  local ready, obstacle = requests:ready(given.timeout)
  if not ready then
    error(obstacle or errors.new("unavailable", "moonpost.request: RabbitMQ cannot be reached, so nothing was sent"), 0)
  end
  local properties = { reply_to = requests.queue, correlation_id = worker:uuid() }
  local caller <close> = requests:expect(properties.correlation_id)
  local id = sending.send(route, data, { headers = given.headers, key = given.key, properties = properties })
  if not caller.reply then
    task.wait(caller, math.max(0, deadline - worker.loop.now()))
  end
  if not caller.reply then
    scope.uncertain = true
    local message = "moonpost.request: no reply on route %s within %s (its message %s may still be handled)"
    message = message:format(text.quote(route), duration.format(given.timeout), id)
    error(errors.new("timeout", message, { uncertain = true }), 0)
  end
  return data_of(caller.reply, worker.app.limits)
end
