-- An app in a scratch folder, driven through the real `moonpost` program against real servers.

local Process = require "spec.support.process"
local host = require "moonpost.host"
local json = require("moonpost.native").json
local scratch = require "spec.support.scratch"
local servers = require "spec.support.servers"

-- A developer's own settings must not lead a spec to their servers.
local UNSET = {
  "AMQP_URL",
  "MANAGEMENT_URL",
  "REDIS_URL",
  "SMTP_URL",
  "SQL_URL",
  "ADMIN",
  "ADMIN_TOKEN",
  "ADMIN_READ_TOKEN",
  "ADMIN_SEND_TOKEN",
  "WEBHOOKS",
}

local App = {}
App.__index = App

-- `files` is the text of app.lua, or maps paths to texts. In files and in commands `$APP` stands for the app's unique
-- name: use it for `name`, exchanges and Redis keys. `env` adds to the environment, where false unsets; the shared
-- servers are used unless it has MOONPOST_AMQP_URL or MOONPOST_REDIS_URL.
function App.new(files, env)
  local self = setmetatable({ name = scratch.name "app", folder = scratch.folder(), env = {} }, App)
  env = env or {}
  for _, name in ipairs(UNSET) do
    self.env["MOONPOST_" .. name], self.env["MOONPOST_" .. name .. "_FILE"] = false, false
  end
  self.env.MOONPOST_AMQP_URL = env.MOONPOST_AMQP_URL == nil and servers.amqp_url()
  self.env.MOONPOST_REDIS_URL = env.MOONPOST_REDIS_URL == nil and servers.redis_url()
  for name, value in pairs(env) do
    self.env[name] = value
  end
  for path, text in pairs(type(files) == "string" and { ["app.lua"] = files } or files or {}) do
    self:write(path, text)
  end
  return self
end

function App:expand(text)
  return (tostring(text):gsub("%$APP", self.name))
end

function App:write(path, text)
  return scratch.write(self.folder .. "/" .. path, self:expand(text))
end

function App:read(path)
  return scratch.read(self.folder .. "/" .. path)
end

-- A command is its words and then, optionally, a table with `env`, `input` and `timeout`.
function App:command(...)
  local argv, options = { host.system.executable, ... }, {}
  if type(argv[#argv]) == "table" then
    options = table.remove(argv)
  end
  for index = 2, #argv do
    argv[index] = self:expand(argv[index])
  end
  local env = {}
  for _, layer in ipairs { self.env, options.env } do
    for name, value in pairs(layer) do
      env[name] = value
    end
  end
  return argv, { env = env, cwd = self.folder, input = options.input, timeout = options.timeout }
end

-- Runs a command to its end: `{ status, stdout, stderr }`.
function App:run(...)
  return Process.run(self:command(...))
end

-- The same, for a command that must succeed.
function App:ok(...)
  local result = self:run(...)
  if result.status ~= 0 then
    error(("`moonpost %s` ended with status %d: %s"):format(..., result.status, result.stderr), 2)
  end
  return result
end

-- What a command that must succeed prints, decoded. The caller passes `--json`.
function App:json(...)
  local printed = self:ok(...).stdout
  local value, reason = json.decode(printed)
  return value or error(("`moonpost %s` printed no JSON (%s): %s"):format(..., reason, printed), 2)
end

-- Writes a script for `moonpost exec`, in which `moonpost` is the API, and returns its path.
function App:script(source)
  return self:write(scratch.name "script" .. ".lua", 'local moonpost = require "moonpost"; ' .. source)
end

-- Runs a script that must succeed.
function App:exec(source, options)
  return self:ok("exec", self:script(source), options or {})
end

-- Starts a command, and returns its process at once.
function App:spawn(...)
  return Process.start(self:command(...))
end

-- Starts `moonpost run` with these further words, and returns its process once it is ready.
function App:start(...)
  local worker = self:spawn("run", ...)
  worker:await "%f[%w]ready%f[%W]"
  return worker
end

return App
