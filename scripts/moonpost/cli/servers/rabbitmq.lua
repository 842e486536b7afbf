-- A private RabbitMQ node on loopback, which shares nothing with one that the machine may run.

local Child = require "moonpost.async.child"
local Server = require "moonpost.cli.servers.server"
local errors = require "moonpost.errors"
local native = require "moonpost.native"

-- The real scripts: Debian's wrappers on the PATH switch to the rabbitmq user.
local SCRIPT_FOLDERS = { "lib/rabbitmq/bin", "lib/rabbitmq/sbin" }

-- Every Erlang program reads these, those that the node and rabbitmqctl start for themselves included. An epmd that
-- one of them started would be a daemon on every interface, and would outlive us.
local ERLANG_FLAGS = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} "
  .. "+sbwt none +sbwtdcpu none +sbwtdio none"

---@class moonpost.RabbitMQServer: moonpost.Server
---@field node string Its name in a cluster.
---@field management_url? string
---@field private management_port? integer
---@field private epmd_port integer
---@field private node_port integer
local RabbitMQ = setmetatable({ name = "RabbitMQ", ready_text = "Server startup complete" }, Server)
RabbitMQ.__index = RabbitMQ

---@param loop moonpost.Loop
---@param options moonpost.ServerOptions A password is that of the user "guest".
---@return moonpost.RabbitMQServer server Not started yet.
function RabbitMQ.new(loop, options)
  local self = Server.new(RabbitMQ, loop, options)
  local password = native.url_encode(options.password or "guest")
  self.url = ("amqp://guest:%s@127.0.0.1:%d"):format(password, self.port)
  self.tls_url = self.tls_port and ("amqps://guest:%s@localhost:%d"):format(password, self.tls_port)
  if options.management then
    self.management_port = loop.host.system.free_port()
    self.management_url = ("http://guest:%s@127.0.0.1:%d"):format(password, self.management_port)
  end
  self.node = ("moonpost%s@localhost"):format(options.cluster and self.port or "")
  self.epmd_port = options.cluster and options.cluster.epmd_port or loop.host.system.free_port()
  self.node_port = loop.host.system.free_port()
  return self
end

---@private
---@return table<string, string|false>
function RabbitMQ:environment()
  local folder, cluster = self.folder, self.options.cluster
  return {
    PATH = self.path,
    HOME = folder,
    ERL_AFLAGS = ERLANG_FLAGS .. (cluster and " -setcookie " .. cluster.cookie or ""),
    ERL_CRASH_DUMP_SECONDS = "0",
    ERL_EPMD_PORT = tostring(self.epmd_port),
    -- With this the script becomes the node, instead of its parent, so our signals reach the node itself.
    RUNNING_UNDER_SYSTEMD = "true",
    NOTIFY_SOCKET = false,
    RABBITMQ_NODENAME = self.node,
    RABBITMQ_NODE_PORT = false,
    RABBITMQ_NODE_IP_ADDRESS = false,
    RABBITMQ_DIST_PORT = tostring(self.node_port),
    RABBITMQ_CONFIG_FILE = folder .. "/rabbitmq.conf",
    RABBITMQ_CONFIG_FILES = folder .. "/conf.d",
    RABBITMQ_ADVANCED_CONFIG_FILE = folder .. "/advanced.config",
    RABBITMQ_CONF_ENV_FILE = folder .. "/rabbitmq-env.conf",
    RABBITMQ_ENABLED_PLUGINS_FILE = folder .. "/enabled_plugins",
    RABBITMQ_MNESIA_BASE = folder .. "/data",
    RABBITMQ_MNESIA_DIR = false,
    RABBITMQ_PID_FILE = folder .. "/pid",
    RABBITMQ_LOG_BASE = folder,
    RABBITMQ_LOGS = "-",
    -- The default pins each scheduler to a core, which suits a broker that has the machine to itself.
    RABBITMQ_SCHEDULER_BIND_TYPE = "u",
  }
end

---@private
---@return string[]
function RabbitMQ:settings()
  local lines = { "listeners.tcp.1 = 127.0.0.1:" .. self.port, "log.console.use_colors = off" }
  local tls = self.options.tls
  if tls then
    lines[#lines + 1] = "listeners.ssl.1 = 127.0.0.1:" .. self.tls_port
    lines[#lines + 1] = "ssl_options.cacertfile = " .. tls.ca
    lines[#lines + 1] = "ssl_options.certfile = " .. tls.cert
    lines[#lines + 1] = "ssl_options.keyfile = " .. tls.key
    lines[#lines + 1] = "ssl_options.verify = " .. (tls.verify and "verify_peer" or "verify_none")
    lines[#lines + 1] = "ssl_options.fail_if_no_peer_cert = " .. tostring(tls.verify == true)
  end
  if self.management_port then
    lines[#lines + 1] = "management.tcp.ip = 127.0.0.1"
    lines[#lines + 1] = "management.tcp.port = " .. self.management_port
  end
  return lines
end

---A node spends a third of its boot reading the plugins that it could enable. Unless someone has enabled one, it is
---shown a folder with the broker alone.
---@private
---@param program string
---@return string|false folder
function RabbitMQ:plugins(program)
  local files, ours = self.loop.host.files, self.folder .. "/plugins"
  local installed = assert(files.absolute(program)):gsub("[^/]*/[^/]*$", "plugins")
  files.remove(ours)
  for _, name in ipairs(files.list(installed) or {}) do
    if name:find "^rabbit%-" and not files.kind(self.folder .. "/enabled_plugins") and files.make_folder(ours) then
      local linked = Child.run(self.loop, { argv = { "ln", "-s", installed .. "/" .. name, ours } })
      return linked ~= nil and linked.status == 0 and ours
    end
  end
  return false
end

---@protected
---@return moonpost.ProcessOptions?
---@return moonpost.Error?
function RabbitMQ:prepare()
  local program, missing = self:find({ "rabbitmq-server" }, SCRIPT_FOLDERS, "rabbitmq-server")
  local epmd, no_epmd = self:find({ "epmd" }, {}, "rabbitmq-server")
  local file, err = self:configure("rabbitmq.conf", self:settings())
  if not (program and epmd and file) then
    return nil, missing or no_epmd or err
  end
  local env = self:environment()
  env.RABBITMQ_ENABLED_PLUGINS = self.management_port ~= nil and "rabbitmq_management"
  env.RABBITMQ_PLUGINS_DIR = not self.management_port and self:plugins(program)
  -- As bytes, since rabbitmq.conf has no quoting that every version reads alike.
  local password = self.options.password
  env.RABBITMQ_SERVER_START_ARGS = password ~= nil
    and ("-rabbit default_pass <<%s>>"):format(table.concat({ password:byte(1, -1) }, ","))
  if self.options.cluster then
    return { argv = { program }, env = env }
  end
  self.helper, err = Child.start(self.loop, {
    argv = { epmd, "-port", tostring(self.epmd_port), "-address", "127.0.0.1" },
    cwd = self.folder,
    stdout = self.log_file,
    stderr = self.log_file,
    group = true,
  })
  return self.helper and { argv = { program }, env = env }, err
end

---Runs rabbitmqctl against this node.
---@param ... string
---@return string? stdout
---@return moonpost.Error?
function RabbitMQ:ctl(...)
  local program, missing = self:find({ "rabbitmqctl" }, SCRIPT_FOLDERS, "rabbitmq-server")
  if not program then
    return nil, missing
  end
  local result, err = Child.run(self.loop, { argv = { program, "--quiet", ... }, env = self:environment() })
  if result and result.status ~= 0 then
    return nil, errors.new("refused", ("rabbitmqctl %s failed: %s%s"):format(..., result.stderr, result.stdout))
  end
  return result and result.stdout, err
end

return RabbitMQ
