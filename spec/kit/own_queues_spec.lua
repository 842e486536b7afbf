-- Whatever stands in one of Moonpost's own queues, the worker lives, and an operator can deal with what is stored.

local Parcel = require "moonpost.message.parcel"
local Random = require "moonpost.testing.random"
local failed_store = require "moonpost.operations.failures"
local native = require "moonpost.native"
local shop = require "spec.kit.shop"
local text = require "moonpost.text"

local SEEDS, MESSAGES = tonumber(os.getenv "OWN_QUEUE_SEEDS") or 3, 100
local PROPERTIES = assert(native.amqp.encode_properties { message_id = "a", headers = { n = 1 } })
local ODD = {
  5,
  -1,
  0,
  1.5,
  1e-9,
  1e300,
  math.maxinteger,
  true,
  false,
  "",
  "@check",
  "\255\0",
  ("x"):rep(300),
  {},
  { 5 },
  { "x" },
  { {} },
  { a = { b = 1 } },
}

local function plan()
  return { after = { 1, 2 }, expect = { "shop.work" } }
end

-- Each gives a queue, and the fields of a sound message for it.
local KINDS = {
  function(id)
    local notice = { stage = "consume", id = id, digest = native.digest(id), error = "no", consumer = "work" }
    notice.routing_key, notice.message_id, notice.round, notice.attempts = "order", id, 1, 1
    notice.errors, notice.steps = { { attempt = 1, at = 1.5, error = "no" } }, { charge = "1" }
    return "failed", notice
  end,
  function(id, random)
    local notice = { stage = random:pick { "publish", "check" }, id = id, digest = native.digest(id), error = "no" }
    notice.route, notice.extras = "order", { check = plan(), hollow = false, round = 1, failure = "@publish:00" }
    return "failed", notice
  end,
  function(id, random)
    local check = { route = "order", id = id, exchange = "orders", routing_key = "order", number = 1 }
    check.extras = { check = plan(), hollow = false, round = 1, failure = "@publish:00" }
    return random:pick { "checks", "resend" }, check
  end,
  function(id)
    return "receipts", { consumer = "shop.work", receipts = { { route = "order", id = id } } }
  end,
}

local function mutate(random, fields)
  local key = random:pick(text.keys(fields))
  if type(fields[key]) == "table" and next(fields[key]) and random:chance(0.7) then
    return mutate(random, fields[key])
  end
  fields[key] = random:chance(0.1) and {} or random:pick(ODD)
  if random:chance(0.1) then
    fields[key] = nil
  end
end

local function damage(random, bytes)
  local at = random:between(1, #bytes)
  return bytes:sub(1, at - 1) .. (random:chance(0.7) and random:bytes(1) .. bytes:sub(at + 1) or "")
end

local function message(random, id)
  local queue, fields = random:pick(KINDS)(id, random)
  local how = random:between(1, 6)
  if how > 2 then
    mutate(random, fields)
  end
  local properties = how == 1 and damage(random, PROPERTIES) or PROPERTIES
  local body = queue == "receipts" and (native.json.encode(text.printable(fields)) or "")
    or Parcel.write(fields, properties, "{}")
  return "shop." .. queue, how == 2 and damage(random, body) or body
end

local function start(told)
  local function tell(failure)
    told[failure.ref] = true
  end
  local app = shop.app(function() end, {}, { on_failed = tell, on_recovered = tell })
  app.routes.order = { exchange = "orders", delivery = "check", check_after = { "1s", "2s" }, expect = { "shop.work" } }
  return shop.launch { app = app }
end

describe("a message in one of Moonpost's own queues", function()
  it("is set aside if it has `extras = 5`", function()
    local t = start {}
    local queue, notice = KINDS[2]("a", Random.new(1))
    notice.extras = 5
    t.broker:publish("", "shop." .. queue, Parcel.write(notice, PROPERTIES, "{}"))
    t:advance "1s"
    assert.matches("queue shop.failed cannot be read", t:failed()[1].error)
  end)

  for seed = 1, SEEDS do
    it(("can be damaged in any way, and is listed, shown, told and replayed (seed %d)"):format(seed), function()
      local random, told = Random.new(seed), {}
      local t = start(told)
      for id = 1, MESSAGES do
        t.broker:publish("", message(random, tostring(id)))
      end
      t:advance "20s"
      local failures = t:failed { status = "failed" }
      assert.is_true(#failures > MESSAGES / 4)
      for _, failure in ipairs(failures) do
        assert.is_true(told[failure.ref])
        assert(native.json.encode(failed_store.printable(failure), 255))
        for _, attempt in ipairs(failure.errors) do
          assert.is_string(attempt.attempt .. os.date("%c", math.floor(attempt.at)) .. attempt.error)
        end
        t.fleet:call(1, function(worker)
          assert(failed_store.replay(worker, failure, "rerun") or failed_store.discard(worker, failure))
        end)
      end
      t:advance "20s"
      for _, purpose in ipairs { "failed", "checks", "resend", "receipts" } do
        local queue = t.broker:queue("shop." .. purpose)
        assert.equal(0, queue:depth() + queue.unacked, purpose)
      end
    end)
  end
end)
