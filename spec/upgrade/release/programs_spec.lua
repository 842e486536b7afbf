-- Programs that were written against the release run on this build, unchanged.

local builds = require "spec.upgrade.builds"
local support = require "spec.support"

local EXAMPLES = builds.release_folder() .. "/examples/"

local function passed(app)
  local result = app:run("test", { timeout = 120 })
  assert.equal(0, result.status, result.stdout .. result.stderr)
  return tonumber(result.stdout:match "(%d+) success%a* / 0 failures / 0 errors / 0 pending")
end

local function example(name, env)
  local app = support.app({}, env)
  assert.equal(0, support.run({ "cp", "-R", EXAMPLES .. name .. "/.", app.folder }).status)
  return app
end

describe("a program of the release", function()
  it("meets a build with another version number", function()
    local app = support.app()
    assert.matches("0.1.0", builds.release(app):ok("--version").stdout, 1, true)
    assert.not_matches("0.1.0", app:ok("--version").stdout, 1, true)
  end)

  for name, specs in pairs { mail = 4, orders = 5, ["orders-check"] = 3, ["orders-table"] = 3, webhooks = 6 } do
    it("passes its specs: examples/" .. name, function()
      local app = example(name)
      app:ok "validate"
      assert.equal(specs, passed(app))
    end)
  end

  it("runs on real servers: the demo, which checks its own totals", function()
    -- The demo's names are fixed, so it gets a Redis of its own. No other spec here uses its queues.
    local app = example("orders", { MOONPOST_REDIS_URL = support.servers.redis().url })
    app.env.MOONPOST_PROGRAM = app:command()[1]
    local result = app:ok("exec", "--roles", "producer,consumer,scanner,failed", "demo.lua", { timeout = 120 })
    assert.matches("Nothing was lost, and nothing was committed twice.", result.stdout, 1, true)
  end)

  it("passes its specs and handles a message: the app that `moonpost new` made", function()
    local app = support.app()
    builds.release(app):ok("new", app.name)
    app.folder = app.folder .. "/" .. app.name
    assert.equal(3, passed(app))

    local worker = app:start()
    app:ok("send", "order.created", '{"id": 1, "customer": "Ada"}')
    worker:await "Thank you, Ada!"
  end)
end)
