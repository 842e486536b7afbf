-- The simulation that tests Moonpost itself: a small shop that uses every way to send, wait, fail and recover.
-- Its waits are short, so that a seed covers few seconds of polling.

local moonpost = require "moonpost"

-- What the shop's database and the outside world hold in the seed that is running.
local outside

local function flaky(msg)
  local trouble = outside.troubles[msg.id:match "m%d+"]
  if trouble and trouble.left > 0 then
    trouble.left = trouble.left - 1
    if trouble.kind == "reject" then
      msg:reject "not today"
    elseif trouble.kind == "retry" then
      msg:retry "150ms"
    elseif trouble.kind == "hang" then
      moonpost.sleep "1h"
    end
    error "it failed"
  end
end

local function billing(msg)
  msg:step("charge", function(key)
    return moonpost.http.post("https://bank.test/charge", { json = { id = msg.id, key = key } }).status
  end)
  msg:write("HINCRBY", "billed", msg.id, 1)
  msg:send("order.paid", { order = msg.id }, { delay = msg.data.delay })
  flaky(msg)
  if msg.data.letter then
    msg:step("letter", function()
      moonpost.http.post("https://post.test/letter", { json = { id = msg.id } })
    end, { once = true })
  end
  if msg.data.note then
    moonpost.send("order.noted", {}, { id = "note-" .. msg.id })
  end
end

local function shipping(msg)
  if msg.routing_key == "order.paid" then
    msg:write("HINCRBY", "shipped", msg.data.order, 1)
  end
end

local function stock(msg)
  flaky(msg)
  moonpost.sleep "20ms"
  msg:write("HINCRBY", "stocked", msg.id, 1)
end

local function consumer(bind, handler)
  return {
    exchange = "shop",
    bind = bind,
    handler = handler,
    retry = { "100ms" },
    lease = "300ms",
    timeout = "1200ms",
    concurrency = 2,
    crashes = 3,
  }
end

local function resend(id)
  return outside.rows[id] or moonpost.ROLLED_BACK
end

local function by_name(msg)
  return "item-" .. msg.id
end

local CHECKS = { "400ms", "400ms" }

local app = {
  name = "shop",
  server_timeout = "500ms",
  shutdown = "50ms",
  routes = {
    ["order.created"] = { exchange = "shop", retry = { "50ms" } },
    ["order.paid"] = { exchange = "shop", retry = { "50ms" } },
    ["order.noted"] = { exchange = "shop", retry = {} },
    ["stock.counted"] = { exchange = "shop", delivery = "check", check_after = CHECKS, retry = { "50ms" } },
    ["stock.moved"] = { exchange = "shop", delivery = "check", check_after = CHECKS, resend = resend },
  },
  consumers = {
    billing = consumer("order.created", billing),
    shipping = consumer({ "order.paid", "order.noted" }, shipping),
    stock = consumer("stock.*", stock),
  },
  on_failed = function(failure)
    outside.told[failure.ref] = true
  end,
}

local JOBS = {}

function JOBS.order(sim, id)
  local random = sim.random
  local order =
    { letter = random:chance(0.4), note = random:chance(0.3), delay = random:chance(0.2) and "100ms" or nil }
  local way = random:between(1, 6)
  if way == 1 then
    return sim:publish { exchange = "shop", routing_key = "order.created", id = id, data = order }
  end
  for _ = 1, way == 2 and 2 or 1 do
    sim:send(
      "order.created",
      order,
      { id = id, wait = way == 3 and "confirm" or nil, delay = way == 4 and "80ms" or nil }
    )
  end
end

-- These share one outbox record.
function JOBS.burst(sim, id)
  local confirm = sim.random:chance(0.2) and "confirm" or nil
  sim:run(function()
    for index, route in ipairs { "order.paid", "order.noted", "order.paid" } do
      local name = id .. "-" .. index
      moonpost.spawn(function()
        pcall(moonpost.send, route, { order = name }, { id = name, wait = index == 1 and confirm or nil })
      end)
    end
  end)
end

function JOBS.note(sim, id)
  sim:send("order.created", { note = true }, { id = id })
end

function JOBS.count(sim, id)
  sim:send("stock.counted", {}, { id = id, delay = sim.random:chance(0.3) and "80ms" or nil })
end

function JOBS.move(sim, id)
  local commits, takes = sim.random:chance(0.7), sim.random:chance(0.15) and "1200ms" or "10ms"
  sim:transaction("stock.moved", id, function()
    moonpost.sleep(takes)
    outside.rows[id] = commits and { id = id } or nil
    return resend(id)
  end)
end

local function workload(sim, job)
  local random = sim.random
  outside = { rows = {}, troubles = {}, told = {} }
  app.partitions = random:chance(0.1) and 2 or 1
  app.consumers.stock.id = random:chance(0.1) and by_name or nil
  app.consumers.stock.rate = random:chance(0.05) and { limit = 1, per = "100ms" } or nil
  app.consumers.billing.breaker = random:chance(0.05) and { failures = 2, cooldown = "200ms" } or nil
  sim.http:stub("POST", "https://*", function()
    local fail = random:chance(0.1) and random:pick { "refuse", "reset" } or nil
    return { delay = random:pick { "0ms", "10ms", "60ms" }, fail = fail }
  end)
  for number = 1, random:between(1, 3) do
    local id = "m" .. number
    if random:chance(0.5) then
      local kind = random:pick { "raise", "raise", "raise", "reject", "retry", "hang" }
      outside.troubles[id] = { kind = kind, left = kind == "hang" and 1 or random:between(1, 4) }
    end
    JOBS[job or random:pick { "order", "order", "order", "count", "count", "move", "move", "burst" }](sim, id)
  end
end

local function requests(sim, url, id)
  local count = 0
  for _, request in ipairs(sim.http.requests) do
    count = count + ((request.url:find(url, 1, true) and request.data.id == id) and 1 or 0)
  end
  return count
end

local invariants = {}

invariants["each order that is done was billed once, and shipped at most once"] = function(sim)
  for _, id in ipairs(sim:done "billing") do
    assert(sim.redis:call("HGET", "billed", id) == "1", id)
    assert((sim.redis:call("HGET", "shipped", id) or "1") == "1", id)
    assert(requests(sim, "charge", id) > 0, id)
  end
  return sim.redis:call("HLEN", "billed") == #sim:done "billing"
end

invariants["no letter is posted twice"] = function(sim)
  for number = 1, 3 do
    assert(requests(sim, "letter", "m" .. number) <= 1, "m" .. number)
  end
end

invariants["on_failed hears of each failure"] = function(sim)
  for _, failure in ipairs(sim:failed()) do
    assert(outside.told[failure.ref], failure.id)
  end
end

-- A worker that is only paused may yet post the letter, so this operator never allows a second one.
local function uncertain()
  return "happened"
end

-- Completes the options of `simulation.run`. With `job`, the workload has only that kind of job.
return function(given)
  return {
    app = app,
    workload = function(sim)
      workload(sim, given.job)
    end,
    invariants = invariants,
    uncertain = uncertain,
    spread = "200ms",
    within = "12h", -- Each step back of Redis's clock may hold a retry for an hour.
    seeds = given.seeds,
    faults = given.faults,
    replay = given.replay,
  }
end
