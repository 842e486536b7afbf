-- `moonpost.redis`.

local commands = require "moonpost.clients.redis.commands"
local effect = require "moonpost.clients.effect"
local errors = require "moonpost.errors"
local outage = require "moonpost.app.outage"
local running = require "moonpost.api.running"

local DAY = 86400

local redis = {}

---Runs a Redis command now. In a handler, `msg:write` is the way to write once.
---@param ... string|number The command and its arguments.
---@return any reply A string, an integer, nil, or a list of these with false for nil.
function redis.call(...)
  local scope, worker = running "moonpost.redis"
  local words, client = commands.words(...), worker:service "keyspace" --[[@as moonpost.Redis]]
  local blocking = commands.blocks(words)
  local _ <close> = outage.watch(scope, client.link, blocking)
  local deadline = worker:deadline() + (blocking and not client.link.trouble and DAY or 0)
  local request = { command = words, key = commands.key(words), deadline = deadline, blocking = blocking }
  request.script_keys = commands.script_keys(words)
  local span <close> = effect.span(scope, "redis", words[1])
  local reply, err = client:call(request)
  if span then
    span:answered(err)
  end
  if err then
    scope.uncertain = scope.uncertain or err.uncertain
    error(err.code == "redis" and errors.new("redis", words[1] .. ": " .. err.message) or err, 0)
  end
  return reply or nil
end

return redis
