-- The simulation that tests workflows: a checkout that reserves, waits for its payment, gathers, sleeps and undoes.
-- Its waits are as short as its leases, so that events, timeouts and faults meet.

local Faults = require "moonpost.simulation.faults"
local moonpost = require "moonpost"
local text = require "moonpost.text"

-- The app and the outside world of the seed that is running.
local app, next_app, outside = {}, {}, nil

local TIMEOUT_MILLISECONDS = 400

local function trouble(msg, place)
  local planned = outside.troubles[place .. " " .. (msg.data.item or msg.data.order)]
  if planned and planned.left > 0 then
    planned.left = planned.left - 1
    if planned.kind == "reject" then
      msg:reject "not today"
    elseif planned.kind == "defer" then
      msg:defer "120ms"
    end
    error "it failed"
  end
end

-- A service that honours idempotency keys, and answers after a while.
local function hold(msg, name)
  msg:step(name, function(key)
    outside.held[key] = outside.held[key] or msg.data.order
    moonpost.sleep "5ms"
    return key
  end, {
    undo = function(key)
      trouble(msg, "undo " .. name)
      outside.released[key] = true
      moonpost.sleep "5ms"
    end,
  })
end

local function note(msg, what)
  msg:write("HINCRBY", "notes", msg.data.order .. " " .. what, 1)
end

local function pay(msg, version)
  local order = msg.data
  for part = 1, order.parts or 1 do
    local options = { event = { "paid", "cancelled" }, key = order.account or order.order, timeout = order.timeout }
    local id = msg:send("asked", {}, { key = msg.key })
    local _, event = assert(pcall(msg.wait, msg, (version.wait or "payment ") .. part, options))
    msg:write("HSET", "asked", id, order.order)
    trouble(msg, "woken")
    if not event or event.name == "cancelled" then
      note(msg, "unpaid")
      msg:undo "not paid"
    end
    note(msg, "paid " .. part)
  end
end

local function pack(msg)
  local items = {}
  for index = 1, msg.data.items do
    items[index] = { item = msg.data.order .. "/" .. index }
  end
  local packed = msg:gather("pack", msg.data.route or "item", items, { timeout = msg.data.patience })
  if packed.pending > 0 and not msg.data.patience then
    msg:write("SET", "hasty", msg.data.order)
  end
  for index, item in ipairs(items) do
    local result = packed.results[index]
    assert(result == nil or result == item.item, "an item has another's reply")
    msg:write("HSET", "gathered", item.item, result and "done" or packed.errors[index] and "failed" or "pending")
  end
end

local function checkout(version)
  return function(msg)
    local order = msg.data
    msg:step(version.step, function() end)
    hold(msg, "stock")
    hold(msg, "credit")
    note(msg, "begun")
    trouble(msg, "start")
    if order.parts ~= 0 then
      pay(msg, version)
    end
    if order.items then
      pack(msg)
    end
    if order.rest then
      hold(msg, "courier")
      msg:sleep("rest", order.rest)
    end
    trouble(msg, "end")
    if order.regrets then
      msg:undo "returned"
    end
    note(msg, "ended")
  end
end

local function item(msg)
  trouble(msg, "item")
  if outside.drowsy then
    msg:sleep("dry", "50ms")
  end
  msg:write("HINCRBY", "packed", msg.data.item, 1)
  msg:reply(msg.data.item)
end

local function consumer(bind, handler)
  local spec = { exchange = "saga", bind = bind, handler = handler, retry = { "100ms" }, concurrency = 2 }
  spec.lease, spec.timeout, spec.crashes = "300ms", "1200ms", 3
  return spec
end

local function by_account(event)
  return event.data.account
end

local function plan(random, place, chance)
  if random:chance(chance) then
    local kind = place:find "^undo" and "raise" or random:pick { "raise", "raise", "reject", "defer" }
    outside.troubles[place] = { kind = kind, left = random:pick { 1, 1, 2, 3 } }
  end
end

local function later(milliseconds)
  return { delay = milliseconds > 0 and milliseconds .. "ms" or nil }
end

local function order(sim, id, data, options)
  for _, place in ipairs { "start", "woken", "end", "undo stock", "undo credit" } do
    plan(sim.random, place .. " " .. id, 0.1)
  end
  data.order, options = id, options or {}
  options.id = id
  sim:send("order", data, options)
end

-- Early, during the parking, at the timeout, or after the end; and now and then twice.
local function event(sim, id, account)
  local random = sim.random
  local route = random:chance(0.15) and "cancelled" or "paid"
  for _ = 1, random:pick { 1, 1, 2 } do
    local options = later(random:pick { 0, 0, 10, 200, TIMEOUT_MILLISECONDS, TIMEOUT_MILLISECONDS + 10, 1500 })
    options.id = id
    if options.delay then
      sim:send(route, { account = account }, options)
    else
      sim:publish { exchange = "saga", routing_key = route, id = id, data = { account = account } }
    end
  end
end

local TIMEOUT = TIMEOUT_MILLISECONDS .. "ms"
local JOBS = {}

function JOBS.payment(sim, id)
  order(sim, id, { timeout = TIMEOUT, rest = sim.random:chance(0.3) and "200ms" or nil })
  event(sim, "e-" .. id, id)
end

-- Several messages take the same events, each in its own time.
function JOBS.shared(sim, id)
  order(sim, id, { timeout = TIMEOUT, account = "all", parts = 2 })
  event(sim, "e-" .. id, "all")
end

function JOBS.endless(sim, id)
  order(sim, id, {})
  if sim.random:chance(0.8) then
    event(sim, "e-" .. id, id)
  end
end

function JOBS.unpaid(sim, id)
  order(sim, id, { timeout = "100ms" })
end

function JOBS.regret(sim, id)
  order(sim, id, { parts = 0, rest = sim.random:chance(0.7) and "100ms" or nil, regrets = true })
end

-- Copies come while it runs, while it waits, and once the dedupe window of its first commit would have passed.
function JOBS.twins(sim, id)
  app.consumers.checkout.dedupe = sim.random:chance(0.3) and "1m" or app.consumers.checkout.dedupe
  local long = app.consumers.checkout.dedupe ~= nil
  local data = { parts = 0, rest = long and "3m" or "300ms" }
  for _, delay in ipairs { 0, 0, 310, long and 100000 or 150 } do
    order(sim, id, data, later(delay))
  end
end

function JOBS.gather(sim, id)
  local random = sim.random
  local data = { parts = 0, items = random:between(0, 3), patience = random:chance(0.3) and "250ms" or nil }
  data.rest, outside.drowsy = random:chance(0.3) and "300ms" or nil, random:chance(0.2)
  for index = 1, data.items do
    plan(random, ("item %s/%d"):format(id, index), 0.3)
  end
  order(sim, id, data)
end

function JOBS.unbound(sim, id)
  order(sim, id, { parts = 0, items = 2, route = "nowhere", patience = sim.random:chance(0.5) and "2s" or nil })
end

function JOBS.ordered(sim, id)
  app.consumers.checkout.ordered = true
  order(sim, id, { timeout = TIMEOUT, rest = sim.random:chance(0.5) and "100ms" or nil }, { key = "customer" })
  event(sim, "e-" .. id, id)
end

function JOBS.checked(sim, id)
  app.routes.order.delivery, app.routes.order.check_after = "check", { "400ms", "400ms" }
  order(sim, id, { parts = 0, rest = "2s" })
end

function JOBS.anonymous(sim, id)
  sim:publish { exchange = "saga", routing_key = "order", data = { order = id, timeout = TIMEOUT } }
  sim:publish { exchange = "saga", routing_key = "paid", data = { account = id } }
  outside.anonymous = true
end

local function copy(original, target)
  for key, value in pairs(original) do
    target[key] = type(value) == "table" and copy(value, {}) or value
  end
  return target
end

local function workload(sim, given)
  local random = sim.random
  outside = { troubles = {}, held = {}, released = {} }
  app.name, app.server_timeout, app.shutdown = "saga", "500ms", "50ms"
  app.partitions, app.routes = random:chance(0.3) and 3 or 1, {}
  for name in ("order asked paid cancelled item nowhere"):gmatch "%S+" do
    app.routes[name] = { exchange = "saga", retry = { "50ms", "50ms" } }
  end
  app.consumers = { checkout = consumer("order", checkout { step = "first" }), item = consumer("item", item) }
  app.consumers.bank, app.consumers.checkout.awaits = consumer("asked", function() end), {}
  for _, name in ipairs { "paid", "cancelled" } do
    app.consumers.checkout.awaits[name] = { exchange = "saga", bind = name, key = by_account }
  end
  outside.job = given.job or random:pick(text.keys(JOBS))
  for number = 1, random:between(1, 3) do
    JOBS[outside.job](sim, "m" .. number)
  end
  -- The next version drops a step and adds one, and now and then renames the waits.
  copy(app, next_app).consumers.checkout.handler =
    checkout { step = "second", wait = (given.renames or random:chance(0.2)) and "money " or nil }
end

local function hash(sim, key)
  local fields, flat = {}, sim.redis:call("HGETALL", key)
  for at = 1, #flat, 2 do
    fields[flat[at]] = flat[at + 1]
  end
  return fields
end

-- A message that was discarded, has no id, or outlasts a short dedupe window may begin again.
local function may_repeat(sim, id)
  return outside.anonymous or app.consumers.checkout.dedupe or sim:discarded("checkout", id)
end

local invariants = {}

invariants["each stretch of an order is noted once"] = function(sim)
  local notes = hash(sim, "notes")
  for _, what in ipairs(text.keys(notes)) do
    assert(notes[what] == "1" or may_repeat(sim, what:match "^%S+"), what)
  end
  for _, id in ipairs(outside.anonymous and {} or sim:done "checkout") do
    assert(notes[id .. " begun"] and notes[id .. " ended"], id)
  end
end

invariants["an order that is done keeps what it holds"] = function(sim)
  for _, id in ipairs(sim:done "checkout") do
    for _, key in ipairs(text.keys(outside.held)) do
      assert(outside.held[key] ~= id or not outside.released[key] or may_repeat(sim, id), id)
    end
  end
end

invariants["a send has the id that later runs are told"] = function(sim)
  local arrived = {}
  for _, id in ipairs(sim:done "bank") do
    arrived[id] = true
  end
  for _, failure in ipairs(sim:failed()) do
    arrived[failure.id] = true
  end
  local asked = hash(sim, "asked")
  for _, id in ipairs(text.keys(asked)) do
    assert(arrived[id] or sim:discarded("bank", id), asked[id])
  end
end

invariants["a gather tells the truth about its items"] = function(sim)
  assert(not sim.redis:call("GET", "hasty") or sim.owner.faults.struck.interrupt, "it went on without an item")
  local gathered, packed = hash(sim, "gathered"), hash(sim, "packed")
  for _, name in ipairs(text.keys(gathered)) do
    assert(gathered[name] ~= "done" or packed[name], name)
  end
  for _, failure in ipairs(sim:failed()) do
    assert(not failure.error:find "another's reply", failure.id)
  end
end

invariants["only a wait for an event is left without an end"] = function(sim)
  local waiting = sim:waiting("checkout")[1]
  return not waiting or outside.job == "endless", waiting
end

-- Completes the options of `simulation.run`. With `job`, the workload has only that one. With `renames`, the next
-- version always renames the waits.
return function(given)
  return {
    app = app,
    next_app = next_app,
    workload = function(sim)
      workload(sim, given)
    end,
    invariants = invariants,
    spread = given.spread or "200ms",
    within = "12h",
    seeds = given.seeds,
    faults = given.faults or { "interrupt", "interrupt", table.unpack(Faults.WITH_WORKFLOWS) },
    leaks = given.leaks ~= false,
  }
end
