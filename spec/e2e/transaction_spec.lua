local databases = require "spec.support.databases"
local support = require "spec.support"
local watched = require "spec.support.watched_app"

local APP = [[
  routes = {
    order = {
      exchange = EXCHANGE,
      delivery = "check",
      check_after = { "3s", "2s" },
      resend = function(id)
        moonpost.redis.call("HINCRBY", "$APP:asked:hook", id, 1)
        return moonpost.sql.one("SELECT id FROM orders WHERE id = ?", id) or moonpost.ROLLED_BACK
      end,
    },
  },
  consumers = { stock = counting "stock" },
]]

-- The order's id is the point at which its producer is killed.
local PRODUCER = [[
  local id = arg[1]
  local function reach(point)
    if point == id then os.execute "kill -9 $PPID" end
  end
  moonpost.sql.query "SELECT 1"
  reach "before the check"
  moonpost.transaction("order", id, function()
    reach "after the check"
    moonpost.sql.transaction(function(tx)
      tx.execute("INSERT INTO orders VALUES (?)", id)
      reach "before the commit"
    end)
    reach "after the commit"
    return { id = id }
  end)
  reach "after the publish"
]]

describe("moonpost.transaction", function()
  it("delivers each committed order and no other, wherever its producer is killed", function()
    local db = databases.new "postgres"
    db:query "CREATE TABLE orders (id text)"
    local shop = watched(APP, { MOONPOST_SQL_URL = db.url })
    local script = shop.app:script(PRODUCER)
    local committed = { "after the commit", "after the publish" }
    for _, point in ipairs { "before the check", "after the check", "before the commit", table.unpack(committed) } do
      assert.equal(137, shop.app:run("exec", script, point).status)
    end
    assert.equal(1, shop:depth "tap")

    shop:await_depth("checks", 4)
    local worker = shop.app:start()
    shop:await_commits("stock", committed)
    support.eventually(function()
      local asked = shop:counts("asked", "hook")
      return asked["after the check"] >= 2 and asked["before the commit"] >= 2
    end, "the last checks")
    -- A message between two of these queues is in neither, so all must stay empty while the worker is stopped.
    support.eventually(function()
      assert.equal(0, worker:stop())
      local left = 0
      for _, queue in ipairs { "checks.wait.2s", "checks", "resend", "failed", "stock" } do
        left = left + shop:depth(queue)
      end
      worker = left > 0 and shop.app:start() or worker
      return left == 0
    end)
    assert.same(shop:await_commits("stock", committed), shop:counts("runs", "stock"))
    assert.same({}, shop:failed())
    assert.equal(2, db:value "SELECT count(*) FROM orders")
  end)
end)
