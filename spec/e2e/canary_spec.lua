-- A bad canary, a good one and a rollback, through the program and on real servers.

local admin = require "spec.support.admin"
local json = require("moonpost.native").json
local support = require "spec.support"

local APP = [[
return {
  name = "$APP",
  routes = { job = { exchange = "$APP" } },
  consumers = { work = { exchange = "$APP", bind = "job", retry = {}, handler = require "work" } },
}]]
local WORK = 'return function(msg) assert(%s, "boom"); msg:write("RPUSH", "$APP:ends", "%s") end'
local LOAD = [[
local count = 0
while count < 30000 and not moonpost.redis.call("GET", "$APP:enough") do
  count = count + 1
  moonpost.send("job", {})
  moonpost.sleep "2ms"
end
print(count)]]

describe("a canary", function()
  it("is dropped or promoted on every worker, and can be rolled back, at no message's cost", function()
    local app, redis = support.app { ["app.lua"] = APP, ["work.lua"] = WORK:format("true", "v1") }, support.redis()
    local function await_version(version)
      support.eventually(function()
        assert.same({ version, version, version }, redis("LRANGE", app.name .. ":ends", -3, -1))
      end)
    end
    local url = app:start({ env = { MOONPOST_ADMIN = "127.0.0.1:0" } }):await "the dashboard is at (http://[^/]+)/"
    app:start()
    local first, sender = app:json("status", "--json").workers[1].release, app:spawn("exec", app:script(LOAD))
    support.eventually(function()
      assert.equal(3, #app:json("status", "--json").workers) -- The sender is one too.
    end)

    app:write("work.lua", WORK:format("false", "v2"))
    local bad = app:run("reload", "--canary", "10%", "--for", "1m")
    assert.equal(1, bad.status)
    assert.matches("\nwork +%d+ +0 %(0.0%%%) +[%d.]+ms +%d+ +%d+ %(100.0%%%)", bad.stdout)
    assert.matches("Dropped: the new code failed %d+ of %d+ attempts of work", bad.stdout)
    assert.equal(3, select(2, bad.stdout:gsub(" runs release " .. first, "")))

    app:write("work.lua", WORK:format("true", "v3"))
    local watched = app:spawn("reload", "--canary", "50%", "--for", "1m")
    watched:await "of 1m: old %d+ attempts"
    assert.matches("Canary %x+ against " .. first .. ": 50%% of attempts", app:run("status").stdout)
    assert.matches("runs 50%% of the attempts beside release " .. first, app:run("doctor").stdout)
    support.eventually(function()
      local _, metrics = admin.http("GET", url .. "/metrics")
      assert.matches('moonpost_release_info{[^}]*release="' .. first, metrics)
      assert.matches('moonpost_canary_attempts{[^}]*consumer="work",side="new"[^}]*} [1-9]', metrics)
    end)
    assert.equal(1, watched:stop())
    assert.matches("Dropped: the command was interrupted", watched:output())

    local good
    -- A slow machine needs longer for enough attempts.
    for _, length in ipairs { "2s", "10s", "30s" } do
      good = json.decode(app:run("reload", "--canary", "50%", "--for", length, "--json").stdout)
      if not (good.reason or ""):find "too few messages" then
        break
      end
    end
    assert.same({ "promoted", good.summary.new.release }, { good.outcome, good.workers[2].release }, good.reason)
    await_version "v3"

    app:write("app.lua", "broken(")
    assert.equal(first, app:json("rollback", "--json", "--name", app.name)[1].release)
    await_version "v1"

    app:write("app.lua", APP)
    assert.equal(1, app:run("rollback").status)
    assert.matches("runs release " .. first .. ", but its %a+.lua has changed", app:run("doctor").stdout)
    redis("SET", app.name .. ":enough", 1)
    assert.equal(0, sender:wait())
    support.eventually(function()
      assert.equal(tonumber(sender:output()), redis("LLEN", app.name .. ":ends"))
    end)
  end)

  it("says what is wrong with its options", function()
    local app = support.app 'return { name = "$APP" }'
    for words, options in pairs {
      ['"0.1" is not a share'] = { "--canary", "0.1" },
      ['"100%" is not a share'] = { "--canary", "100%" },
      ["--for is the length of a canary"] = { "--for", "1m" },
      ["--for: "] = { "--canary", "5%", "--for", "2" },
    } do
      local result = app:run("reload", table.unpack(options))
      assert.same({ 2, true }, { result.status, result.stderr:find(words, 1, true) ~= nil })
    end
  end)
end)
