local RabbitMQ = require "moonpost.cli.servers.rabbitmq"
local Redis = require "moonpost.cli.servers.redis"
local host = require "moonpost.host"
local support = require "spec.support"
local loop = require("moonpost.async.task").current().loop

-- The live processes that work in a folder or below it, which all of a server's do.
local function processes_in(folder)
  local found = {}
  for _, name in ipairs(host.files.list "/proc") do
    local cwd = name:find "^%d+$" and host.files.absolute("/proc/" .. name .. "/cwd")
    found[#found + 1] = cwd and cwd:find(host.files.absolute(folder), 1, true) == 1 and name or nil
  end
  return found
end

-- The addresses on which those processes listen, in the kernel's hex.
local function listeners_in(folder)
  local sockets, addresses = "", {}
  for _, pid in ipairs(processes_in(folder)) do
    sockets = sockets .. support.run({ "ls", "-l", "/proc/" .. pid .. "/fd" }).stdout
  end
  for line in (support.read "/proc/net/tcp" .. support.read "/proc/net/tcp6"):gmatch "[^\n]+" do
    local address, inode = line:match "^%s*%d+: (%x+):%x+ %S+ 0A %S+ %S+ %S+%s+%d+%s+%d+ (%d+)"
    addresses[#addresses + 1] = address and sockets:find("socket:[" .. inode .. "]", 1, true) and address or nil
  end
  return addresses
end

describe("private servers", function()
  it("name the package when one is not installed", function()
    local folder = support.folder { ["one_spec.lua"] = 'it("starts", require("spec.support").servers.redis)' }
    local env = { PATH = folder, MOONPOST_SERVERS = false }
    local result = support.run({ host.system.executable, "test", folder }, { env = env })
    assert.matches("Redis is not installed (on Debian: apt-get install redis-server)", result.stdout, 1, true)
    local _, err = RabbitMQ.new(loop, { folder = folder, prefix = folder }):start()
    assert.matches("RabbitMQ is not installed in " .. host.files.absolute(folder), err.message, 1, true)
  end)

  it("show the log of one that cannot start", function()
    local _, err = Redis.new(loop, { folder = support.folder(), config = { "no-such-setting 1" } }):start()
    assert.matches("Redis ended as it started.*no%-such%-setting", err.message)
  end)

  it("keep Redis's port, password and data over a kill", function()
    local server = support.servers.redis { password = 'p "a\\s/s#é' }
    support.redis(server.url)("SET", "kept", "yes")
    server:kill()
    assert(server:start())
    assert.equal("yes", support.redis(server.url)("GET", "kept"))
    assert.error_matches(function()
      support.redis("redis://127.0.0.1:" .. server.port)("GET", "kept")
    end, "NOAUTH")
  end)

  it("keep RabbitMQ's port and queues over a restart, on loopback, and leave no process", function()
    local server = support.servers.rabbitmq { tls = support.certificates().server }
    local client = support.amqp(server.url)
    client:call("queue.declare", { queue = "kept", durable = true })
    client:publish("", "kept", "body", { delivery_mode = 2 })
    local addresses = listeners_in(server.folder)
    assert.is_true(#addresses >= 4, "AMQP, TLS, the node and epmd each listen")
    for _, address in ipairs(addresses) do
      assert.is_true(address == "0100007F" or address == ("0"):rep(24) .. "01000000", address)
    end
    assert(server:restart())
    assert.matches("kept%s+1", assert(server:ctl("list_queues", "name", "messages")))
    server:stop()
    support.eventually(function()
      assert.same({}, processes_in(server.folder))
    end)
  end)

  it("end when the process that started them is killed", function()
    local folder = support.folder {
      ["one_spec.lua"] = [[
        local task = require "moonpost.async.task"
        assert(require("moonpost.cli.servers").new(task.current().loop, os.getenv "DATA"):start())
        io.stderr:write "both are up\n"
        task.sleep(120)
      ]],
    }
    local parent = support.start({ host.system.executable, "test", folder }, { env = { DATA = folder } })
    parent:await("both are up", 120)
    assert.is_true(#processes_in(folder) >= 3)
    parent:kill()
    support.eventually(function()
      assert.same({}, processes_in(folder))
    end)
  end)
end)
