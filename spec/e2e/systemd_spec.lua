-- What a worker tells systemd, as heard by a stand-in for its socket.

local support = require "spec.support"

local LISTENER = [[
import socket, sys
listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
listener.bind(sys.argv[1].replace("@", "\0", 1))
listener.settimeout(120)
print("listening", flush=True)
while True:
    print(listener.recv(4096).decode().replace("\n", "|"), flush=True)]]

local function listen(socket)
  local listener = support.start { "python3", "-c", LISTENER, socket }
  listener:await "listening"
  return listener
end

describe("under systemd, a worker", function()
  it("is ready only once it works, and tells of each reload and of its stop", function()
    local app, socket = support.app 'return { name = "$APP", shutdown = "45s" }', support.folder() .. "/notify"
    local systemd, redis = listen(socket), support.proxy(app.env.MOONPOST_REDIS_URL)
    redis:cut()
    local worker = app:spawn("run", { env = { NOTIFY_SOCKET = socket, MOONPOST_REDIS_URL = redis.url } })
    worker:await "unavailable"
    worker:signal "HUP"
    worker:await "reloaded"
    assert.not_matches("READY", systemd:output())
    redis:restore()
    systemd:await "generation 2|READY=1\n$"

    app:ok "reload"
    systemd:await "|RELOADING=1|MONOTONIC_USEC=%d+\n[^\n]*generation 3|READY=1\n$"
    app:write("app.lua", 'error "two\\nlines"')
    worker:signal "HUP"
    systemd:await "generation 3; reload refused: app.lua:1: two[^|]+lines|READY=1\n$"

    assert.equal(0, worker:stop())
    systemd:await "|STOPPING=1|EXTEND_TIMEOUT_USEC=60000000\n$"
  end)

  it("reaches an abstract socket, and works on if there is none", function()
    local app = support.app 'return { name = "$APP" }'
    local systemd = listen("@" .. app.name)
    app:start { env = { NOTIFY_SOCKET = "@" .. app.name } }
    systemd:await "READY=1"
    app:start({ env = { NOTIFY_SOCKET = app.folder .. "/absent" } }):await "cannot notify systemd"
  end)
end)
