-- The simulation that tests keys and flow: a help desk with ordered tickets, limits for each tenant, debounced edits,
-- deferrals and a batch handler. A seed has one job, and only the consumers that it needs.

local Faults = require "moonpost.simulation.faults"
local moonpost = require "moonpost"
local text = require "moonpost.text"

-- The app and the planned troubles of the seed that is running.
local app, next_app, troubles = {}, {}, nil

local RATE = { limit = 2, per = "1s" }

local function work(msg)
  local trouble = troubles[msg.id]
  msg:step("look", function() end)
  if trouble and trouble.left > 0 then
    trouble.left = trouble.left - 1
    if trouble.kind == "reject" then
      return msg:reject "not today"
    elseif trouble.kind == "defer" then
      return msg:defer "120ms"
    end
    error "it failed"
  end
  msg:write("HINCRBY", "handled", msg.routing_key .. " " .. msg.id, 1)
  for index = 1, msg.data.echoes or 0 do
    msg:send("echo", {}, { key = msg.key, id = msg.id .. "-echo-" .. index })
  end
  if msg.data.edits then
    msg:send("edit", {}, { debounce = { key = "page", wait = msg.data.edits } })
  end
end

local function one(msg)
  moonpost.sleep(msg.data.takes or "1ms")
  work(msg)
end

local function many(msgs)
  moonpost.sleep "5ms"
  for _, msg in ipairs(msgs) do
    work(msg)
  end
end

local function add(name, keys)
  keys.exchange, keys.bind, keys.handler = "desk", name, keys.batch and many or one
  keys.retry, keys.lease, keys.timeout = keys.retry or { "100ms" }, "300ms", "1200ms"
  keys.concurrency, keys.crashes = 4, 3
  app.routes[name], app.consumers[name] = { exchange = "desk", retry = { "50ms", "50ms" } }, keys
end

local function plan_trouble(random, id)
  if random:chance(0.25) then
    troubles[id] = { kind = random:pick { "raise", "raise", "reject", "defer" }, left = random:pick { 1, 1, 2, 3 } }
  end
  return id
end

local function ordered(random)
  local keys = { ordered = random:chance(0.25) and "skip_failed" or true }
  keys.batch = random:chance(0.2) and { size = 2, wait = "10ms" } or nil
  keys.max_parked = random:chance(0.2) and { count = 2 } or nil
  keys.prefetch = random:chance(0.3) and 2 or nil
  keys.retry = random:chance(0.2) and { first = "50ms", attempts = 3, jitter = 0.5 } or nil
  return keys
end

-- Each message is made by a foreign client, at its own moment or with the others.
local function publish(sim, route, count, data)
  for number = 1, count do
    local key, id = sim.random:pick { "a", "a", "a", "b" }, plan_trouble(sim.random, "m" .. number)
    sim:publish { exchange = "desk", routing_key = route, id = id, data = data, headers = { ["x-moonpost-key"] = key } }
  end
end

local JOBS = {}

function JOBS.foreign(sim)
  add("ticket", ordered(sim.random))
  publish(sim, "ticket", 6, {})
end

function JOBS.keyed(sim)
  add("ticket", ordered(sim.random))
  for sender = 1, 2 do
    local key, ids = sim.random:pick { "a", "a", "b" }, {}
    for number = 1, 3 do
      ids[number] = plan_trouble(sim.random, ("m%d-%d"):format(sender, number))
    end
    sim:run(function()
      for _, id in ipairs(ids) do
        moonpost.send("ticket", {}, { key = key, id = id })
      end
    end)
  end
end

function JOBS.staged(sim)
  add("ticket", ordered(sim.random))
  add("echo", { ordered = true })
  publish(sim, "ticket", 3, { echoes = sim.random:between(1, 2) })
end

function JOBS.tenants(sim)
  local random = sim.random
  local per_key = random:pick { { concurrency = 2 }, { concurrency = 1 }, { rate = RATE } }
  local breaker = random:chance(0.3) and { failures = 1, cooldown = "1500ms" } or nil
  add("export", { per_key = per_key, breaker = breaker })
  publish(sim, "export", 7, { takes = "80ms" })
end

-- The first failure keeps messages in hand that their key's rate limit has let through.
function JOBS.throttled(sim)
  add("export", { per_key = { rate = RATE }, breaker = { failures = 1, cooldown = "2500ms" } })
  publish(sim, "export", 7, {})
  troubles.m1 = { kind = "raise", left = 1 }
end

function JOBS.edits(sim)
  local random = sim.random
  local debounce = { key = "page", wait = random:pick { "50ms", "2s" }, max = random:pick { "100ms", "1m", "1m" } }
  add("edit", {})
  for _ = 1, 5 do
    sim:send("edit", {}, { debounce = debounce, key = random:chance(0.2) and "a" or nil })
  end
  if random:chance(0.5) then
    add("ticket", ordered(random))
    publish(sim, "ticket", 3, { edits = debounce.wait })
  end
end

function JOBS.lists(sim)
  add("index", { batch = { size = 4, wait = "100ms" } })
  publish(sim, "index", 6, {})
end

function JOBS.deferrals(sim)
  add("index", {})
  publish(sim, "index", 3, {})
  troubles.m1 = { kind = "defer", left = 3 }
end

local function workload(sim, given)
  troubles = {}
  app.name, app.server_timeout, app.shutdown = "desk", "500ms", "50ms"
  app.routes, app.consumers, app.partitions = {}, {}, sim.random:chance(0.2) and 2 or 1
  JOBS[given.job or sim.random:pick(text.keys(JOBS))](sim)
  -- The next version turns the keys off, or on; or it has the same terms, so that the keys' promises hold throughout.
  for name, value in pairs(app) do
    next_app[name] = value
  end
  next_app.consumers = {}
  local steady = given.steady or sim.random:chance(0.4)
  for name, old in pairs(app.consumers) do
    local new = { ordered = not (old.ordered or old.per_key) }
    for key in ("exchange bind handler batch retry lease timeout concurrency crashes"):gmatch "%S+" do
      new[key] = old[key]
    end
    next_app.consumers[name] = steady and old or new
  end
end

-- Completes the options of `simulation.run`. With `job`, the workload has only that one. With `steady`, the
-- next version never changes the keys.
return function(given)
  return {
    app = app,
    next_app = next_app,
    workload = function(sim)
      workload(sim, given)
    end,
    spread = given.spread or "200ms",
    within = given.within or "12h",
    seeds = given.seeds,
    faults = given.faults or Faults.KINDS,
    leaks = given.leaks ~= false,
  }
end
