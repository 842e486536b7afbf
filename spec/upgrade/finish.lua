-- Has this build finish all that leftovers.lua left, and shows that each thing was read whole and done once.

local assert = require "luassert"
local leftovers = require "spec.upgrade.leftovers"
local support = require "spec.support"

local SECONDS = 60

-- The names in the texts, as the counts that they should have.
local function once(...)
  local counts = {}
  for name in table.concat({ ... }, " "):gmatch "%S+" do
    counts[name] = 1
  end
  return counts
end

-- Committed before the upgrade.
local DONE = "done audited recovered miswritten miswritten-owed row-sent staging half-receipted"
-- These have no finished step, and go on by themselves.
local UNTOUCHED = "queued unpublished delayed bounced staged checked committed purged row-waiting row-bounced "
  .. "stray-replaying leased "
  .. ("bundled-%d "):rep(12):format(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12)
-- These have a finished step, and go on by themselves.
local BEGUN = "interrupted parked retrying retrying-without-id rejected-replaying"
-- These need an operator: those with a finished step, and those without.
local FAILED = "rejected rejected-bytes rejected-notice uncertain-happened uncertain-rerun uncertain-killed"
local UNDELIVERED = "stray row-stray unanswered-purged unanswered-late"

-- Of the messages that did not come as "order".
local ROUTING_KEYS = {
  ["audited"] = "audit",
  ["bounced"] = "bounced",
  ["row-bounced"] = "bounced",
  ["stray"] = "stray",
  ["stray-replaying"] = "stray",
  ["row-stray"] = "stray",
  ["unanswered-purged"] = "late",
  ["unanswered-late"] = "late",
  ["uncertain-happened"] = "payment",
  ["uncertain-rerun"] = "payment",
}

local function await_commits(shop, ...)
  local expected = once(...)
  support.eventually(function()
    assert.same(expected, shop:noted "commits")
  end, "each message to commit once", SECONDS)
end

local function stored_failures()
  local failures = {
    ["rejected-replaying"] = "consume replaying",
    ["stray-replaying"] = "publish replaying",
    ["miswritten-owed"] = "write failed",
  }
  for id, state in pairs(leftovers.FAILURES) do
    failures[id] = failures[id] or state
  end
  return failures
end

local function read_before_any_worker_runs(shop)
  local app = shop.app
  assert.same(stored_failures(), shop:failures())
  local record = app:json("failed", "show", "rejected", "--json")[1]
  assert.equal(shop.body "rejected", record.body)
  assert.equal("acme", record.headers.tenant)
  assert.matches("no such customer", record.errors[1].error)
  assert.same({ reserve = { shelf = 7 } }, record.steps)
  assert.equal("pay", app:json("failed", "show", "uncertain-rerun", "--json")[1].uncertain)
  assert.same({ "crm.contacts" }, app:json("trace", "half-receipted", "--json").receipts[1].received)
  assert.equal(1, app:json("trace", "bounced", "--json").outbox[1].attempts)
  assert.equal("accepted", app:json("trace", "done", "--json").timeline[1].event)
end

local function go_on_unaided(shop)
  await_commits(shop, DONE, UNTOUCHED, BEGUN)
  local failures = stored_failures()
  failures["rejected-replaying"], failures["stray-replaying"] = "consume success", "publish success"
  failures["rejected-notice"], failures["uncertain-killed"] = "consume failed", "consume failed"
  support.eventually(function()
    assert.same(failures, shop:failures())
    assert.is_not_nil(shop:noted("after:on_failed")["miswritten-owed"])
  end, "the queued failure, the one of the killed once step, and the hook that was owed", SECONDS)
  assert.is_nil(shop:noted("after:runs")["unanswered-late"], "the paused consumer ran")
end

local function operate(shop)
  local app = shop.app
  app:ok("resume", "late")
  app:ok("failed", "replay", "rejected", "rejected-bytes", "rejected-notice", "stray", "row-stray", "unanswered-purged")
  app:ok("failed", "replay", "--happened", "uncertain-happened", "uncertain-killed")
  app:ok("failed", "replay", "--rerun", "uncertain-rerun")
  app:ok("failed", "discard", "miswritten", "miswritten-owed")
  app:exec 'assert(moonpost.cancel("order", "distant"), "the delayed send was not found")'
  await_commits(shop, DONE, UNTOUCHED, BEGUN, FAILED, UNDELIVERED)
end

local function await_rest(shop)
  local recovered = {}
  for id in pairs(once("recovered rejected-replaying stray-replaying", FAILED, UNDELIVERED)) do
    recovered[id] = (leftovers.FAILURES[id] or "consume"):match "%a+" .. " success"
  end
  local rows = once "row-sent row-waiting row-bounced"
  rows["row-stray"] = 2
  support.eventually(function()
    for _, queue in ipairs(shop.QUEUES) do
      assert.equal(0, shop:depth(queue), queue)
    end
    local status = shop.app:json("status", "--json")
    assert.same({ 0, 0 }, { status.outbox.records, status.outbox.delayed })
    for _, consumer in ipairs(status.consumers) do
      assert.is_true(consumer.duplicate > 0 or not once("audit billing")[consumer.name], consumer.name)
    end
    assert.same(recovered, shop:failures())
    assert.same(rows, shop:rows())
  end, "the queues, the outbox, the failures and the table to settle", SECONDS)
end

local function judge(shop)
  assert.same(once(DONE, UNTOUCHED, BEGUN, FAILED, UNDELIVERED), shop:noted "commits")
  assert.same(once(UNTOUCHED, BEGUN, FAILED, UNDELIVERED), shop:noted "after:runs")
  assert.same(once(UNTOUCHED, UNDELIVERED), shop:noted "after:reserved")
  assert.same(once "uncertain-rerun", shop:noted "after:paid")
  local attempts, bodies = shop:noted "attempts", shop:noted "bodies"
  for name, details in pairs(shop:noted "details") do
    assert.equal(shop.body(name), bodies[name])
    -- A transaction takes no headers.
    assert.equal(
      ("%s %s 7"):format(ROUTING_KEYS[name] or "order", name ~= "committed" and "acme" or nil),
      details,
      name
    )
    assert.equal(name == "parked" or name:find "^retrying" ~= nil, attempts[name] > 1, "spent attempts of " .. name)
  end
end

return function(shop)
  shop.app.env.MENDED = "yes"
  read_before_any_worker_runs(shop)
  shop.app:ok "declare"
  local worker = shop.app:start()
  go_on_unaided(shop)
  operate(shop)
  await_rest(shop)
  assert.equal(0, worker:stop())
  judge(shop)
end
