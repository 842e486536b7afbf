-- The simulation that tests Moonpost itself: a small shop that uses every way to send, wait, fail and recover.
-- Its waits are short, so that a seed covers few seconds of polling.

local Faults = require "moonpost.simulation.faults"
local moonpost = require "moonpost"
local text = require "moonpost.text"

-- What the shop's database and the outside world hold in the seed that is running.
local outside

-- Twice this fits in a worker's memory, and four times does not.
local BULK = ("x"):rep(5 << 19)

local function flaky(msg)
  local trouble = outside.troubles[msg.id:match "m%d+" or msg.data.name]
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
  if outside.broken > 0 then
    outside.broken = outside.broken - 1
    error "the bank is closed"
  end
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
  if msg.data.takes then
    moonpost.sleep(msg.data.takes)
  end
  if msg.routing_key == "order.paid" then
    msg:write("HINCRBY", "shipped", msg.data.order, 1)
  end
end

local function stock(msg)
  flaky(msg)
  moonpost.sleep "20ms"
  msg:write("HINCRBY", "stocked", msg.id, 1)
end

-- A neighbour of the others, or with `shipping` one of its victims.
local function heavy(msg)
  local held = {}
  for index = 1, msg.data.bulk or 0 do
    held[index] = BULK .. BULK
  end
  for _ = 1, msg.data.waits or 1 do
    if msg.data.spin then
      outside.sim:spin(msg.data.spin)
    end
    moonpost.sleep "30ms"
  end
  return #held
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
  moonpost.redis.call("GET", "catalogue")
  return "item-" .. (msg.data.name or msg.id)
end

local CHECKS = { "400ms", "400ms" }

local FIRST = {
  name = "shop",
  server_timeout = "500ms",
  shutdown = "50ms",
  limits = { memory = "8MiB" },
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

local function copy(original)
  local fields = {}
  for key, value in pairs(original) do
    fields[key] = type(value) == "table" and copy(value) or value
  end
  return fields
end

-- The shop in the seed that is running, and its next version.
local app, next_app = {}, {}

local function become(target, source)
  for key in pairs(target) do
    target[key] = nil
  end
  for key, value in pairs(copy(source)) do
    target[key] = value
  end
end

-- Each is had by about one seed in ten, unless the plan names one.
local SETTINGS = {}

function SETTINGS.partitions()
  app.partitions = 2
end

function SETTINGS.named()
  app.consumers.stock.id = by_name
end

function SETTINGS.rate(random)
  app.consumers[random:pick { "stock", "billing", "shipping" }].rate = { limit = random:pick { 1, 5 }, per = "100ms" }
end

function SETTINGS.breaker(random)
  for _, name in ipairs { "billing", "stock" } do
    app.consumers[name].breaker = { failures = random:between(1, 2), cooldown = "200ms" }
  end
end

-- The first attempts fail and open it, so that the next messages wait in hand.
function SETTINGS.open_breaker()
  app.consumers.billing.breaker, outside.broken = { failures = 1, cooldown = "600ms" }, 3
end

function SETTINGS.fixed_prefetch()
  app.consumers.shipping.prefetch = 4
end

function SETTINGS.ledger()
  app.retry_in = "ledger"
end

function SETTINGS.in_order()
  app.consumers.billing.concurrency = 1
end

-- Longer than the policy `expires` of the fault of that name.
function SETTINGS.slow_retry()
  app.consumers.billing.retry, app.consumers.stock.retry = { "90s" }, { "90s" }
end

local JOBS = {}

function JOBS.anonymous(sim, id)
  local data = { name = id, letter = sim.random:chance(0.4) }
  local key = sim.random:chance(0.7) and "order.created" or "stock.seen"
  sim:publish { exchange = "shop", routing_key = key, data = data }
end

-- Enough quick messages that the prefetch grows and messages are claimed ahead. Later ones may turn out slow.
function JOBS.flood(sim, id)
  local slow = sim.random:chance(0.3) and sim.random:pick { "20ms", "400ms" } or nil
  for wave = 1, 3 do
    sim:run(function()
      moonpost.sleep((wave - 1) * 120 .. "ms")
      for index = 1, 10 do
        local name = ("%s-%d-%d"):format(id, wave, index)
        local data = { order = name, takes = wave == 3 and slow or index % 3 == 0 and "1ms" or nil }
        moonpost.spawn(function()
          pcall(moonpost.send, "order.paid", data, { id = name })
        end)
      end
    end)
  end
  -- These also count as jobs, which spreads the faults over the flood.
  for index = 1, 16 do
    sim:publish { exchange = "shop", routing_key = "order.noted", id = id .. "-" .. index, data = {} }
  end
end

-- Copies of a slow message, enough to fill every worker's prefetch, and then another message.
function JOBS.twins(sim, id)
  sim:run(function()
    for _ = 1, 14 do
      moonpost.send("order.paid", { order = id, takes = "1100ms" }, { id = id })
    end
    moonpost.send("order.paid", { order = id .. "-next" }, { id = id .. "-next" })
  end)
end

local function neighbours(sim, id, bad, good)
  app.consumers.bad, app.consumers.good = consumer("bad", heavy), consumer("good", heavy)
  for index = 1, 2 do
    sim:publish { exchange = "shop", routing_key = "bad", id = id .. "-bad-" .. index, data = bad }
    sim:publish { exchange = "shop", routing_key = "good", id = id .. "-good-" .. index, data = good }
  end
end

function JOBS.spin(sim, id)
  neighbours(sim, id, { spin = sim.random:pick { "100ms", "250ms", "700ms" }, waits = 4 }, { waits = 20 })
end

function JOBS.greed(sim, id)
  neighbours(sim, id, { bulk = sim.random:pick { 1, 1, 2 }, waits = 4 }, { bulk = 1 })
end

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

function JOBS.letter(sim, id)
  sim:send("order.created", { letter = true }, { id = id })
end

function JOBS.doomed(sim, id)
  outside.troubles[id] = { kind = "reject", left = 1 }
  sim:send("order.created", {}, { id = id })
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

local COMMON_JOBS = { "order", "order", "order", "anonymous", "count", "count", "move", "move", "burst" }
-- These cost several times as much.
local RARE_JOBS = { "flood", "flood", "flood", "twins", "spin", "spin", "greed" }

local function workload(sim, given)
  local random = sim.random
  outside = { sim = sim, rows = {}, troubles = {}, told = {}, broken = 0 }
  become(app, FIRST)
  for _, name in ipairs(text.keys(SETTINGS)) do
    if given.setting == name or (not given.setting and random:chance(0.1)) then
      SETTINGS[name](random)
    end
  end
  sim.http:stub("POST", "https://*", function()
    local fail = random:chance(0.1) and random:pick { "refuse", "reset" } or nil
    local status = not fail and random:chance(0.05) and 502 or nil
    return { delay = random:pick { "0ms", "10ms", "60ms" }, fail = fail, status = status }
  end)
  for number = 1, random:between(1, 3) do
    local id = "m" .. number
    if random:chance(0.5) then
      local kind = random:pick { "raise", "raise", "raise", "reject", "retry", "hang" }
      outside.troubles[id] = { kind = kind, left = kind == "hang" and 1 or random:between(1, 4) }
    end
    local job = given.job or random:pick(number == 1 and random:chance(0.15) and RARE_JOBS or COMMON_JOBS)
    JOBS[job](sim, id)
  end
  become(next_app, app)
  next_app.consumers.stock.queue, next_app.consumers.billing.queue =
    "shop.stock-2", random:chance(0.5) and "shop.billing-2" or nil
  next_app.consumers.shipping.bind = random:pick { "order.paid", { "*.paid", "*.noted" } }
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
    assert(requests(sim, "letter", "m" .. number) <= 1 or sim:discarded("billing", "m" .. number), "m" .. number)
  end
end

invariants["on_failed hears of each failure"] = function(sim)
  for _, failure in ipairs(sim:failed()) do
    assert(outside.told[failure.ref], failure.id)
  end
end

invariants["no `id` function fails"] = function(sim)
  for _, failure in ipairs(sim:failed()) do
    assert(not failure.error:find "`id` function", failure.error)
  end
end

-- A worker that is only paused may yet post the letter, so this operator never allows a second one.
local function uncertain()
  return "happened"
end

-- Completes the options of `simulation.run`. With `job` or `setting`, the workload has only that one.
return function(given)
  return {
    app = app,
    next_app = next_app,
    workload = function(sim)
      workload(sim, given)
    end,
    invariants = invariants,
    uncertain = uncertain,
    spread = "200ms",
    within = "12h", -- Each step back of Redis's clock may hold a retry for an hour.
    seeds = given.seeds,
    faults = given.faults or Faults.KINDS,
    -- A former queue is emptied 11 s after its last worker was killed, and an idle seed's polls come late.
    patience = given.patience or "1m",
    leaks = given.leaks ~= false,
    replay = given.replay,
  }
end
