-- A worker of 0.1.0 knows no lines, and would run a keyed consumer's messages in any order.

local Shop = require "spec.e2e.shop"
local builds = require "spec.upgrade.builds"
local support = require "spec.support"

it("refuses `ordered`, `key` and `debounce` while a worker of 0.1.0 is live, and then takes them", function()
  local shop = Shop.new()
  local old, new = builds.release(shop):start(), shop:start()
  support.eventually(function()
    return #shop:status().workers == 2
  end, "both workers' reports")
  shop:edit { consumer = "ordered = true" }
  local refusal = "consumers.work: `ordered` cannot work while %S+ runs Moonpost 0.1"
  local started = shop:run "run"
  assert.equal(1, started.status)
  assert.matches(refusal, started.stderr)
  new:signal "HUP"
  new:await(refusal)

  shop:edit {}
  for option, feature in pairs {
    ['key = "A"'] = "a send with `key`",
    ['debounce = { key = 1, wait = "1s" }'] = "`debounce`",
  } do
    local sent = shop:run("exec", shop:script(('moonpost.send("job", {}, { %s })'):format(option)))
    assert.matches(feature .. " cannot work while %S+ runs Moonpost 0.1", sent.stderr)
  end

  assert.equal(0, old:stop())
  shop:edit { consumer = "ordered = true" }
  shop:ok "reload"
  local ids, lines = Shop.numbered(20)
  shop:ok("send", "job", "--key", "A", "--id-field", "n", { input = lines })
  support.eventually(function()
    assert.same(ids, shop:list "done")
  end)
end)
