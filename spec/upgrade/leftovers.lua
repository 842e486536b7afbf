-- Has a program leave one of each thing that Moonpost stores or queues. Each is seen to be there before it goes on.
--
-- A thing stays where it is because the role that would take it further does not run, so no step races a clock.

local assert = require "luassert"
local support = require "spec.support"

local eventually = support.eventually

local leftovers = {}

-- The failure records that `settled` leaves.
leftovers.FAILURES = {
  ["rejected"] = "consume failed",
  ["rejected-bytes"] = "consume failed",
  ["rejected-replaying"] = "consume failed",
  ["recovered"] = "consume success",
  ["uncertain-happened"] = "consume failed",
  ["uncertain-rerun"] = "consume failed",
  ["miswritten"] = "write failed",
  ["stray"] = "publish failed",
  ["stray-replaying"] = "publish failed",
  ["row-stray"] = "publish failed",
  ["unanswered-purged"] = "check failed",
  ["unanswered-late"] = "check failed",
}

local function await_depth(shop, queue, least)
  eventually(function()
    return shop:depth(queue) >= least
  end, ("%d in queue %s"):format(least, queue))
end

local function await_noted(shop, what, ...)
  for _, name in ipairs { ... } do
    eventually(function()
      return shop:noted(what)[name]
    end, name .. " in " .. what)
  end
end

local function await_trace(shop, id, condition)
  eventually(function()
    return condition(shop.app:json("trace", id, "--json")) or false
  end, "the trace of " .. id)
end

local function purge(shop, queue)
  await_depth(shop, queue, 1)
  assert.is_true(shop:purge(queue) > 0)
end

-- What stays although every role runs: done marks, a failure record of each stage, a pause, a distant send, and rows
-- that are sent or failed. Returns the worker.
function leftovers.settled(shop)
  local app = shop.app
  app:ok("schema", "--apply")
  app:ok("pause", "late")
  local worker = app:start()
  shop:send("hasty", "unanswered-purged")
  purge(shop, "late")
  shop:send("hasty", "unanswered-late")
  for _, id in ipairs { "done", "rejected", "rejected-replaying", "recovered", "miswritten" } do
    shop:send("order", id)
  end
  local options = '{ id = "rejected-bytes", headers = { tenant = "acme" } }'
  app:exec(('moonpost.send("order", %q, %s)'):format(shop.body "rejected-bytes", options))
  shop:send("audit", "audited")
  shop:send("payment", "uncertain-happened")
  shop:send("payment", "uncertain-rerun")
  shop:send("stray", "stray")
  shop:send("stray", "stray-replaying")
  shop:send("order", "distant", "--delay", "3650d")
  shop:insert("order", "row-sent")
  shop:insert("stray", "row-stray")
  eventually(function()
    return shop:failures().recovered
  end, "the failure to replay")
  app:ok("failed", "replay", "recovered")
  await_noted(shop, "commits", "done", "audited", "row-sent")
  eventually(function()
    assert.same(leftovers.FAILURES, shop:failures())
    assert.same({ ["row-sent"] = 1, ["row-stray"] = 2 }, shop:rows())
  end, "a failure record of each stage")
  return worker
end

local function rows(shop)
  shop:insert("bounced", "row-bounced")
  eventually(function()
    return shop.database:value "SELECT attempts FROM moonpost_messages WHERE id = 'row-bounced'" > 0
  end, "the broker to refuse a row")
end

-- Checks that are due, resend commands, and a stored receipt that its sender will not give again.
local function checks(shop)
  local sender = shop.app:spawn(
    "exec",
    shop.app:script [[
      local function die(id) io.stdout:write(id, " is open\n"):flush() moonpost.sleep "10m" end
      moonpost.spawn(moonpost.transaction, "hasty", "rolled-back", function() die "rolled-back" end)
      moonpost.transaction("checked", "committed", function() die "committed" end)
    ]]
  )
  sender:await "rolled%-back is open"
  sender:await "committed is open"
  sender:kill()
  shop:send("checked", "purged")
  purge(shop, "billing")
  shop:send("shared", "half-receipted")
  shop:receipt("crm.contacts", "shared", "half-receipted")

  local checker = shop.app:start("--roles", "checker")
  await_trace(shop, "half-receipted", function(trace)
    return trace.receipts[1]
  end)
  await_depth(shop, "resend", 1)
  assert.equal(0, checker:stop())
  await_depth(shop, "checks", 1)
end

-- Outbox records: single, bundled, delayed, refused once, and of replays.
local function outbox(shop)
  local link, lines = support.proxy(shop.app.env.MOONPOST_AMQP_URL), {}
  local away = { MOONPOST_AMQP_URL = link.url }
  link:cut()
  for index = 1, 12 do
    lines[index] = shop.body("bundled-" .. index)
  end
  local input = { env = away, input = table.concat(lines, "\n") }
  local bundling = shop.app:spawn("send", "order", "--id-field", "id", "--header", "tenant=acme", input)
  assert.equal("queued", shop:send("order", "unpublished", { env = away }).status)
  assert.equal(0, bundling:wait())
  assert.equal("scheduled", shop:send("order", "delayed", "--delay", "1s").status)
  assert.equal("queued", shop:send("bounced", "bounced").status)
  shop.app:ok("failed", "replay", "rejected-replaying", "stray-replaying", { env = away })

  -- In the release's outbox, a field of 14 bytes is a bundle.
  local bundles = 0
  for partition = 0, 1 do
    for _, token in ipairs(shop.redis("HKEYS", ("{%s:%d}:outbox"):format(shop.name, partition))) do
      bundles = bundles + (#token == 14 and 1 or 0)
    end
  end
  assert.is_true(bundles > 0, "no sends were bundled")
end

-- This worker is stopped in good order. Killed before its ack, it would leave two messages that no id tells to be one.
local function retry_without_id(shop)
  local worker = shop.app:start("--roles", "consumer")
  local headers = { name = "retrying-without-id", tenant = "acme" }
  shop.amqp:publish(shop.name, "order", shop.body(headers.name), { headers = headers })
  await_depth(shop, "billing.wait.3s", 1)
  assert.equal(0, worker:stop())
end

-- What a consumer leaves when it is killed: leases, steps, retries, a staged send, a receipt, a notice and a hook to call.
local function attempts(shop)
  local worker = shop.app:start("--roles", "consumer")
  for id in ("leased interrupted uncertain-killed parked staging rejected-notice miswritten-owed"):gmatch "%S+" do
    shop:send("order", id)
  end
  await_noted(shop, "before:hanging", "leased", "interrupted", "uncertain-killed")
  await_noted(shop, "commits", "staging", "miswritten-owed", "half-receipted")
  await_trace(shop, "parked", function(trace)
    return trace.outbox[1]
  end)
  await_depth(shop, "failed", 1)
  await_depth(shop, "receipts", 1)

  shop:send("order", "retrying")
  await_depth(shop, "billing.wait.3s", 2)
  worker:kill()
  eventually(function()
    return select(2, shop.amqp:depth(shop.name .. ".billing")) == 0
  end, "the broker to take the deliveries back")
end

function leftovers.all(shop)
  local worker = leftovers.settled(shop)
  rows(shop)
  assert.equal(0, worker:stop())
  shop:insert("order", "row-waiting")
  checks(shop)
  outbox(shop)
  retry_without_id(shop)
  attempts(shop)

  -- Messages in work queues: a new one, one whose check still waits, and duplicates of done ones.
  shop:send("order", "queued")
  shop:send("order", "done")
  shop.app:ok("send", "audit", shop.body "audited", "--id", "another id")
  shop:send("checked", "checked")
end

return leftovers
