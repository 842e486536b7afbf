-- The servers of a run: a shared pair that starts when first asked for, and others for specs that disturb theirs.

local RabbitMQ = require "moonpost.cli.servers.rabbitmq"
local Redis = require "moonpost.cli.servers.redis"
local host = require "moonpost.host"
local scope = require "spec.support.scope"
local scratch = require "spec.support.scratch"
local task = require "moonpost.async.task"

local servers = {}

local function start(class, options)
  options = options or {}
  options.folder = scratch.folder()
  local server = class.new(task.current().loop, options)
  scope.cleanup(function()
    server:kill()
  end)
  return assert(server:start())
end

-- Started servers of the current block's own. The options are those of moonpost.ServerOptions, without the folder.
function servers.rabbitmq(options)
  return start(RabbitMQ, options)
end

function servers.redis(options)
  return start(Redis, options)
end

-- Other specs use the shared servers at the same time: keep to names of your own, and never stop or flush them.
function servers.amqp_url()
  return host.getenv "MOONPOST_TEST_AMQP_URL" or scope.once("rabbitmq", servers.rabbitmq).url
end

-- The shared broker that has the management API: `{ url, management_url }`. In a whole run it is the only shared one.
function servers.managed()
  local management_url = host.getenv "MOONPOST_TEST_MANAGEMENT_URL"
  if management_url then
    return { url = servers.amqp_url(), management_url = management_url }
  end
  return scope.once("managed rabbitmq", function()
    return servers.rabbitmq { management = true }
  end)
end

function servers.redis_url()
  return host.getenv "MOONPOST_TEST_REDIS_URL" or scope.once("redis", servers.redis).url
end

return servers
