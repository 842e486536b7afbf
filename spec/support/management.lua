-- Plays the operator of a real broker, through the management API of `servers.managed()`.
--
--   local app = support.app(SOURCE, support.management.env())
--   support.management.policy(app.name, { ["delivery-limit"] = 5 })

local Condition = require "moonpost.async.condition"
local host = require "moonpost.host"
local native = require "moonpost.native"
local scope = require "spec.support.scope"
local scratch = require "spec.support.scratch"
local servers = require "spec.support.servers"
local task = require "moonpost.async.task"

local REPLY_SECONDS = 30
local GUEST = "Authorization: Basic Z3Vlc3Q6Z3Vlc3Q="

local management = {}

-- Calls `/api/PATH`, which must succeed, and returns its JSON.
function management.call(method, path, body)
  local loop, ended = task.current().loop, Condition.new()
  local id = loop:watch(function()
    ended:notify()
  end)
  local exchange <close> = host.http.start(id, {
    method = method,
    url = servers.managed().management_url:gsub("//.*@", "//") .. "/api/" .. path,
    headers = { GUEST, "Content-Type: application/json" },
    body = body and assert(native.json.encode(body)),
    limit = 1 << 24,
    decodes = true,
  })
  ended:wait(REPLY_SECONDS)
  loop:unwatch(id)
  local status, _, bytes = assert(exchange:result())
  assert(status < 300, ("%s %s: status %d: %s"):format(method, path, status, bytes))
  return bytes ~= "" and assert(native.json.decode(bytes)) or nil
end

-- The environment of an app that runs on this broker.
function management.env()
  local broker = servers.managed()
  return { MOONPOST_AMQP_URL = broker.url, MOONPOST_MANAGEMENT_URL = broker.management_url }
end

-- Sets a policy for the queues whose names begin with `prefix`, a regular expression, until the block ends.
-- Options: `name`, `priority`, and `operator` for an operator policy. Returns its name.
function management.policy(prefix, definition, options)
  options = options or {}
  local name = options.name or scratch.name "policy"
  local path = (options.operator and "operator-policies" or "policies") .. "/%2F/" .. name
  local policy = { pattern = "^" .. prefix, definition = definition, priority = options.priority or 0 }
  policy["apply-to"] = "queues"
  management.call("PUT", path, policy)
  scope.cleanup(function()
    management.call("DELETE", path)
  end)
  return name
end

-- Makes a vhost that lasts until the block ends, and returns its AMQP URL. RabbitMQ 3.10 ignores `default_queue_type`.
function management.vhost(settings)
  local name = scratch.name "vhost"
  management.call("PUT", "vhosts/" .. name, settings)
  management.call("PUT", "permissions/" .. name .. "/guest", { configure = ".*", write = ".*", read = ".*" })
  scope.cleanup(function()
    management.call("DELETE", "vhosts/" .. name)
  end)
  return servers.managed().url .. "/" .. name
end

return management
