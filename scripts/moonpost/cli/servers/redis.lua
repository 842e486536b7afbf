-- A private Redis or Valkey on loopback, with an append-only file that is synced every second.

local Server = require "moonpost.cli.servers.server"
local native = require "moonpost.native"

---@class moonpost.RedisServer: moonpost.Server
local Redis = setmetatable({ name = "Redis", ready_text = "Ready to accept connections" }, Server)
Redis.__index = Redis

---@param value string
---@return string
local function quoted(value)
  return '"' .. value:gsub('[%c"\\]', function(byte)
    return ("\\x%02x"):format(byte:byte())
  end) .. '"'
end

---@param loop moonpost.Loop
---@param options moonpost.ServerOptions
---@return moonpost.RedisServer server Not started yet.
function Redis.new(loop, options)
  local self = Server.new(Redis, loop, options)
  local login = options.password and ":" .. native.url_encode(options.password) .. "@" or ""
  self.url = ("redis://%s127.0.0.1:%d"):format(login, self.port)
  self.tls_url = self.tls_port and ("rediss://%slocalhost:%d"):format(login, self.tls_port)
  self.ready_text = options.sentinel and "+monitor" or nil
  return self
end

---@protected
---@return moonpost.ProcessOptions?
---@return moonpost.Error?
function Redis:prepare()
  local program, missing = self:find({ "redis-server", "valkey-server" }, {}, "redis-server")
  if not program then
    return nil, missing
  end
  local lines = { "bind 127.0.0.1", "port " .. self.port, "appendonly yes", "appendfsync everysec", 'save ""' }
  local password, tls = self.options.password, self.options.tls
  if password then
    lines[#lines + 1] = "requirepass " .. quoted(password)
  end
  if tls then
    lines[#lines + 1] = "tls-port " .. self.tls_port
    lines[#lines + 1] = "tls-ca-cert-file " .. quoted(tls.ca)
    lines[#lines + 1] = "tls-cert-file " .. quoted(tls.cert)
    lines[#lines + 1] = "tls-key-file " .. quoted(tls.key)
    lines[#lines + 1] = "tls-auth-clients " .. (tls.verify and "yes" or "no")
  end
  local file, err = self:configure("redis.conf", lines)
  return file and { argv = { program, file, self.options.sentinel and "--sentinel" or nil } }, err
end

return Redis
