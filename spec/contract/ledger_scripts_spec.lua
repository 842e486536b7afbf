-- Every script of the ledger does the same on a real Redis as on the in-memory one.
--
-- The calls are recorded from the simulation and from a tour of what it does not use. Each recording is then played to
-- both servers with its own clock, and their replies and all that they store are compared.

local Claims = require "moonpost.ledger.claims"
local Client = require "moonpost.testing.redis.client"
local World = require "moonpost.testing.world"
local desk = require "spec.simulation.desk"
local guard = require "moonpost.app.guard"
local history = require "moonpost.ledger.history"
local host = require "moonpost.host"
local identity = require "moonpost.message.identity"
local jobs = require "moonpost.ledger.jobs"
local listing = require "moonpost.ledger.outbox_listing"
local moonpost = require "moonpost"
local saga = require "spec.kit.saga"
local scripts = require "moonpost.ledger.scripts"
local shop = require "spec.kit.shop"
local simulated = require "spec.simulation.shop"
local simulation = require "moonpost.simulation"
local support = require "spec.support"
local text = require "moonpost.text"

-- Runs before each script. The recording's time comes as two more keys, and nothing expires while it is played.
local STILL_CLOCK = [[
local real = redis
local redis = setmetatable({}, { __index = real })
function redis.call(verb, ...)
  if verb == "TIME" then
    return { KEYS[2], KEYS[3] }
  elseif string.find(verb, "EXPIRE") then
    real.call(verb, "no such key", (select(2, ...)))
    return real.call("EXISTS", (...))
  end
  return real.call(verb, ...)
end
]]
local READ = { hash = { "HGETALL" }, list = { "LRANGE", 0, -1 }, set = { "SMEMBERS" }, string = { "GET" } }
READ.zset = { "ZRANGE", 0, -1, "WITHSCORES" }

local function script_names()
  local names = {}
  for _, file in ipairs(assert(host.files.list(host.system.scripts .. "/moonpost/ledger/redis"))) do
    local name = file:match "^(.*)%.lua$"
    if name and not text.starts(name, "prelude") then
      names[scripts[name].sha], names[scripts[name].source] = name, name
    end
  end
  return names
end

-- Returns a list of calls for each in-memory Redis that workers have used in `fn`.
local function record(fn)
  local execute, names, recordings, by_server = Client.execute, script_names(), {}, {}
  function Client.execute(client, words)
    local result, name = execute(client, words), not client.script and client.link and names[words[2]]
    if name and words[1] ~= "SCRIPT" and not (type(result) == "table" and result.err) then
      local calls, time = by_server[client.redis] or {}, client.redis:microseconds()
      recordings[#recordings + 1], by_server[client.redis] = not calls[1] and calls or nil, calls
      calls[#calls + 1] = { name = name, words[4], time // 1000000, time % 1000000, table.unpack(words, 5) }
    end
    return result
  end
  local ok, err = pcall(fn)
  Client.execute = execute
  assert(ok, err)
  return recordings
end

-- Redis promises no order for the members of a set or the fields of a hash, so a reply's values are compared as a bag.
local function values_of(reply, path, values)
  if type(reply) ~= "table" then
    values[#values + 1] = ("%s %s %s"):format(path, type(reply or false), reply or false)
  end
  for index, item in ipairs(type(reply) == "table" and reply or {}) do
    values_of(item, path .. "/" .. (type(item) == "table" and index or ""), values)
  end
  table.sort(values)
  return values
end

local function stored(call)
  local keys = {}
  for _, key in ipairs(call("KEYS", "*")) do
    local read = READ[call("TYPE", key)]
    keys[key] = values_of(call(read[1], key, table.unpack(read, 2)), "", {})
  end
  return keys
end

-- Users copy these rules from the manual, so a script that needs a further command would break their apps.
local function documented_user(server)
  local words, user = { "ACL", "SETUSER", "moonpost", "~*" }, support.redis(server.url)
  for word in support.read("docs/servers.md"):match("ACL SETUSER moonpost (.-)\n```"):gmatch "%S+" do
    words[#words + 1] = not text.starts(word, "~") and word or nil
  end
  user(table.unpack(words))
  user("AUTH", "moonpost", "PASSWORD")
  return user
end

local function compare(real, user, calls, played)
  local memory, shas = World.new():redis(), {}
  local function kit(...)
    return memory:call(...)
  end
  real "FLUSHALL"
  for _, call in ipairs(calls) do
    local name = call.name
    if not shas[name] then
      local source = STILL_CLOCK .. scripts[name].source
      shas[name] = real("SCRIPT", "LOAD", source)
      kit("SCRIPT", "LOAD", source)
    end
    local expected = values_of(user("EVALSHA", shas[name], 3, table.unpack(call)), "", {})
    assert.same(expected, values_of(kit("EVALSHA", shas[name], 3, table.unpack(call)), "", {}), name)
    played[name] = true
  end
  assert.same(stored(real), stored(kit))
end

-- What only timers, commands and the dashboard ask for.
local function tour()
  local timers = { clock = { every = "1m", handler = function() end } }
  local t = shop.start(function(msg)
    assert(msg.id ~= "purged", "not yet")
    msg:reject "not today"
  end, { trace = true }, { timers = timers })
  t:send("order", {}, { id = "failing" })
  t:send("order", {}, { id = "purged" })
  t:drain()
  t.broker:queue("shop.work.wait.10s"):purge()
  t:send("order", {}, { id = "later", delay = "1h" })
  t.broker.fate = function(message)
    return message.routing_key == "done" and "nack" or nil
  end
  t:send("done", {}, { id = "refused" })
  t:advance "1m"
  t.broker.fate = nil
  t:replay("done", "refused", { body = "[]" })
  t:handle("next", { id = "seeded", body = "{}", steps = { first = "1" } })
  t:advance "20m"
  t:run(function()
    local worker = guard.scope().worker
    local deadline, outbox = worker:deadline(), worker.producer.outbox
    worker.control:pause("work", true, deadline)
    worker.control:mark_timer("paused", "clock", true, deadline)
    require("moonpost.operations.timers").run(worker, "clock")
    worker.control:workers(deadline)
    for _, action in ipairs { "hold", "start", "hold", "promote", "promote", "drop", "request" } do
      worker.control:canary(action, { token = "tried", share = 0.1, seconds = 60 }, 6, { token = action }, deadline)
    end
    history.add(worker.ledger, { at = worker.control:counts(deadline).now }, deadline)
    for number = 1, 52 do
      jobs.save(worker.ledger, { id = "job " .. number, started_at = number }, deadline)
    end
    jobs.find(worker.ledger, "stop", "job 52", deadline)
    jobs.find(worker.ledger, "read", nil, deadline)
    worker.failures:causes(deadline)
    worker.failures:page({ words = "today" }, nil, deadline)
    worker.failures:page({ words = "tödäy" }, nil, deadline)
    worker.failures:discard(worker.failures:find("failing", deadline)[1])
    listing.delayed(outbox.ledger, nil, 10, deadline)
    listing.search(outbox.ledger, "later", 1, deadline)
    moonpost.cancel("order", "later")
    Claims.unresolved(worker.ledger, "work", { identity.of("order", "purged"), identity.of("order", "unknown") })
  end)
end

-- Lines, with each way of settling a message, and bursts of debounced sends.
local function tour_of_keys(keys)
  local deferred = {}
  local t = shop.start(function(msg)
    if msg.data.defers and not deferred[msg.id] then
      deferred[msg.id] = true
      msg:defer("5s", "not now")
    elseif msg.data.fails then
      msg:reject "not today"
    end
    assert(msg.attempt > 1 or not msg.data.retries, "not yet")
    msg:send("done", {}, { key = msg.key, debounce = { wait = "1s" } })
  end, keys, { partitions = 2 })
  for index, trouble in ipairs { "none", "defers", "retries", "fails", "none", "none" } do
    t:send("order", { [trouble] = true }, { id = "A" .. index, key = "A" })
    t:send("order", {}, { key = index, debounce = { key = "B", wait = "2s" } })
  end
  t:advance "6m"
  t:run(function()
    require("moonpost.operations.keys").list(guard.scope().worker, 5)
  end)
  t:replay("work", "A4")
  t:advance "5s"
  t:discard("work", "A4")
  t:advance "5s"
end

-- Each kind of wait, and each way in which one ends.
local function tour_of_workflows()
  local t = saga.start(
    function(msg)
      msg:step("reserve", function() end, { undo = function() end })
      if not msg:wait("payment", { event = "paid", key = msg.id, timeout = "1m" }) then
        msg:undo "not paid"
      end
      msg:gather("pack", "item", { 1, 2 })
      msg:sleep("rest", "1s")
      assert(msg.id ~= "late", "not today")
    end,
    nil,
    { partitions = 2 },
    function(msg)
      msg:reply(msg.data)
    end
  )
  t:send("paid", { order = "early" })
  for _, id in ipairs { "early", "late", "never" } do
    saga.order(t, id)
  end
  saga.order(t, "unwanted")
  t:run(function()
    local worker = guard.scope().worker
    require("moonpost.operations.status").read(worker, 5)
    assert(require("moonpost.operations.waiting").each(worker, { id = "never" })())
  end)
  t:cancel("work", "unwanted", { undo = true })
  t:handle("work", { id = "seeded", body = "{}", waits = { { kind = "wait", name = "payment" } } })
  t:send("paid", { order = "late" })
  t:advance "3m"
  t:undo("work", "late")
  t:advance "1s"
end

it("runs every script of the ledger on a real Redis, which answers and stores what the kit's does", function()
  local recordings = record(function()
    tour()
    tour_of_workflows()
    tour_of_keys { ordered = true }
    tour_of_keys { per_key = { concurrency = 2, rate = { limit = 2, per = "1s" } } }
    simulation.run(desk { job = "throttled", faults = {}, seeds = 1, leaks = false })
    for _, under in ipairs {
      { setting = "rate", job = "flood", faults = {}, seeds = 1 },
      { setting = "breaker", job = "order", faults = { "crash" }, seeds = 6 },
      { setting = "ledger", job = "order", faults = {}, seeds = 4 },
      { setting = "partitions", faults = { "nack", "crash", "pause", "purge" }, seeds = 12 },
    } do
      under.leaks = false
      simulation.run(simulated(under))
    end
  end)
  local server, played, missed = support.servers.redis(), {}, {}
  local real, user = support.redis(server.url), documented_user(server)
  for _, calls in ipairs(recordings) do
    compare(real, user, calls, played)
  end
  for _, name in pairs(script_names()) do
    missed[name] = not played[name] or nil
  end
  assert.same({}, text.keys(missed), "no recording calls these scripts, so add their use to the tour")
end)
