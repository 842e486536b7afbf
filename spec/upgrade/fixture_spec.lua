-- The part of `./dev upgrade` that needs no history: the release's data comes from a file that the release wrote.

local Shop = require "spec.upgrade.shop"
local databases = require "spec.support.databases"
local finish = require "spec.upgrade.finish"
local fixture = require "spec.upgrade.fixture"

describe("the fixture of the release's data", function()
  it("is finished once by this build", function()
    local shop = Shop.new(databases.new "postgres")
    fixture.load(shop)
    finish(shop)
  end)
end)
