-- `./dev demo`: runs examples/orders/demo.lua under `moonpost exec`, from its folder, on private servers.

local Child = require "moonpost.async.child"
local errors = require "moonpost.errors"
local host = require "moonpost.host"
local support = require "spec.support"
local task = require "moonpost.async.task"

local DEMO_SECONDS = 300

io.stderr:write "dev: starting a private RabbitMQ and a private Redis on loopback\n"
local demo = errors.check(Child.start(task.current().loop, {
  argv = { host.system.executable, "exec", "--roles", "producer,consumer,scanner,failed", "demo.lua" },
  cwd = "examples/orders",
  env = {
    MOONPOST_REDIS_URL = support.servers.redis().url,
    MOONPOST_AMQP_URL = support.servers.rabbitmq().url,
    MOONPOST_REDIS_URL_FILE = false,
    MOONPOST_AMQP_URL_FILE = false,
    MOONPOST_PROGRAM = host.system.executable,
  },
}))
support.cleanup(function()
  demo:stop()
end)
return demo:wait(DEMO_SECONDS) or errors.raise("timeout", "the demo did not end within %ds", DEMO_SECONDS)
