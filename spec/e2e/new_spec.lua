-- A new app, from `moonpost new` through its specs to `moonpost dev`, and files as editors really save them.

local host = require "moonpost.host"
local support = require "spec.support"

local ORDER = '{"id": 1, "customer": "Ada"}'

-- A made app, in a folder whose name begins with `prefix`.
local function made(prefix)
  local app = support.app()
  local report = app:json("new", prefix .. app.name, "--json")
  app.folder, app.name = report.folder, report.app
  return app
end

local function edit(app, path, from, to)
  local changed, count = app:read(path):gsub(from, to)
  assert.is_true(count > 0)
  app:write(path, changed)
end

describe("moonpost new", function()
  it("makes specs that pass, and that fail once the handler is broken, under stock busted too", function()
    local app = made "Ada's 商店 "
    local function statuses()
      -- A sanitized native.so loads only into a program that has the sanitizer's runtime.
      local env = { LD_PRELOAD = support.asan, ASAN_OPTIONS = "detect_leaks=0" }
      local stock = support.run({ "busted", "--filter-out", "it's not there" }, { cwd = app.folder, env = env })
      local ours = app:run "test"
      return { ours.status, ours.stdout:match "%d+ success", stock.status, stock.stdout:match "%d+ success" }
    end
    assert.same({ 0, "3 success", 0, "3 success" }, statuses())
    edit(app, "handlers/thanks.lua", "msg:write", "msg:wrote")
    assert.same({ 1, "1 success", 1, "1 success" }, statuses())
  end)

  it("gives the app a valid name, whatever the folder's is", function()
    local app = support.app()
    for folder, name in pairs {
      ["my shop (v2.1)/"] = "my-shop-v2-1",
      ['a/b/"%1"\n@NAME@'] = "1-NAME",
      ["..."] = "app",
      ["amq"] = "amq-app",
      ["caf\xE9"] = "caf-xE9",
      ["x" .. ("店"):rep(60)] = "x" .. ("店"):rep(19),
    } do
      assert.equal(name, app:json("new", folder, "--json").app)
      assert.equal(name, app:json("validate", "--app", folder, "--json").app)
    end
  end)

  it("takes an empty folder, and refuses any other without touching it", function()
    local app = support.app()
    app:ok("new", ".")
    app:write("app.lua", "mine")
    for target, complaint in pairs { ["."] = "is not empty", ["app.lua"] = "is a file", ["app.lua/x"] = "cannot" } do
      local result = app:run("new", target)
      assert.equal(1, result.status)
      assert.matches(complaint, result.stderr, 1, true)
    end
    assert.equal("mine", app:read "app.lua")
  end)
end)

describe("moonpost dev", function()
  it("follows saves in place and by rename, with CRLF and a BOM, in a path with spaces and Chinese", function()
    local app = made "我的 shop "
    for _, path in ipairs { "app.lua", "handlers/thanks.lua", "spec/thanks_spec.lua" } do
      app:write(path, "\xEF\xBB\xBF" .. app:read(path):gsub("\n", "\r\n"))
    end
    app:ok "test"
    local dev = app:spawn "dev"
    dev:await "ready"
    local function expect(generation, words)
      dev:await(generation > 1 and "reloaded generation=" .. generation or "")
      app:ok("send", "order.created", { input = "\xEF\xBB\xBF" .. ORDER .. "\r\n\r\n" })
      dev:await(words)
    end
    expect(1, "Thank you, Ada")

    edit(app, "handlers/thanks.lua", "local order =", "local order = =")
    dev:await "reload refused: handlers/thanks.lua:7: "
    local mended = app:read("handlers/thanks.lua"):gsub("= =", "="):gsub('"Thank you, %%s!"', "greeting")
    app:write("texts/greeting.txt", "Merci, %s")
    mended = mended:gsub('require "moonpost"', '%0 local greeting = io.lines "texts/greeting.txt"()')
    assert(os.rename(app:write("handlers/.thanks.lua.tmp", mended), app.folder .. "/handlers/thanks.lua"))
    expect(2, "Merci, Ada")

    app:write("texts/greeting.txt", "谢谢, %s")
    support.eventually(function()
      app:ok("send", "order.created", ORDER)
      return dev:log():find "谢谢, Ada"
    end)
  end)

  it("with --test keeps the old code while the specs fail", function()
    local app = made ""
    local dev = app:spawn("dev", "--test")
    dev:await "ready"
    edit(app, "handlers/thanks.lua", '"INCR"', '"DECR"')
    dev:await "reload refused: the specs failed"
    edit(app, "spec/thanks_spec.lua", 'equal%("1"', 'equal("-1"')
    dev:await "reloaded generation=2"
  end)

  it("takes a save that was made while a server was still starting", function()
    local app = made ""
    local proxy = support.proxy(app.env.MOONPOST_AMQP_URL)
    proxy:silence()
    local dev = app:spawn("dev", { env = { MOONPOST_AMQP_URL = proxy.url } })
    support.eventually(function()
      return proxy:held() > 0
    end)
    edit(app, "handlers/thanks.lua", "Thank you", "Merci")
    proxy:restore()
    dev:await "reloaded generation=2"
  end)

  it("stops when its terminal is closed", function()
    local app = made ""
    local terminal = [[
import os, pty, sys
pid, terminal = pty.fork()
if pid == 0:
    os.execv(sys.argv[1], sys.argv[1:])
seen = b""
while b"ready" not in seen:
    seen += os.read(terminal, 4096)
os.close(terminal)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))]]
    local argv = { "python3", "-c", terminal, "/usr/bin/timeout", "--foreground", "40", host.system.executable, "dev" }
    assert.equal(0, support.run(argv, { cwd = app.folder, env = app.env }).status)
  end)
end)
