-- A worker of 0.1.0 would take the promotion of a canary, or a rollback, for a reload of its files.

local Shop = require "spec.e2e.shop"
local builds = require "spec.upgrade.builds"
local support = require "spec.support"

it("refuses a canary and a rollback while a worker of 0.1.0 runs", function()
  local shop = Shop.new()
  builds.release(shop):start()
  shop:start()
  support.eventually(function()
    return #shop:status().workers == 2
  end, "both workers' reports")
  for what, words in pairs { ["a canary"] = { "reload", "--canary", "10%" }, ["a rollback"] = { "rollback" } } do
    local result = shop:run(table.unpack(words))
    assert.equal(1, result.status)
    assert.matches(what .. " cannot work while %S+ runs Moonpost 0.1", result.stderr)
  end
end)
