-- The release leaves one of each thing that it stores or queues, and this build takes over on the same servers.

local Shop = require "spec.upgrade.shop"
local builds = require "spec.upgrade.builds"
local databases = require "spec.support.databases"
local finish = require "spec.upgrade.finish"
local leftovers = require "spec.upgrade.leftovers"

describe("all that the release stored or queued", function()
  for dialect, queue_type in pairs { postgres = "quorum", mysql = "classic" } do
    it(("is finished once by this build, with %s queues and a table in %s"):format(queue_type, dialect), function()
      local shop = Shop.new(databases.new(dialect), { QUEUE_TYPE = queue_type })
      local new = shop.app
      shop.app = builds.release(new)
      leftovers.all(shop)
      shop.app = new
      finish(shop)
      for _, name in ipairs { "retrying", "retrying-without-id" } do
        assert.equal(1, shop.redis("SCARD", shop.name .. ":idempotency keys:" .. name), "a step's keys")
      end
    end)
  end
end)
