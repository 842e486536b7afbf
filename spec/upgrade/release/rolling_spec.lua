-- A rolling upgrade: a worker and a sender of each version share an app under load, and then the release's are replaced.

local builds = require "spec.upgrade.builds"
local support = require "spec.support"

local APP = [[
local moonpost = require "moonpost"
local BUILD = os.getenv "RUN_BY_RELEASE" and "release" or "new"

local function times(count, wait)
  local waits = {}
  for index = 1, count do waits[index] = wait end
  return waits
end

local function commit(msg, consumer)
  msg:write("HINCRBY", "$APP:commits:" .. consumer, msg.id, 1)
  msg:write("HINCRBY", "$APP:commits", BUILD, 1)
end

local function bill(msg)
  local kind = msg.data.kind
  local begun_by = kind ~= "plain" and msg:step("begin", function() return BUILD end)
  -- While both versions run, a retry can be finished only by the one that did not begin it.
  local own = begun_by == BUILD and moonpost.redis.call("GET", "$APP:both")
  if kind == "waits" and (own or msg.attempt == 1) then
    error "not yet"
  elseif kind == "parks" and (own or msg.attempt == 1) then
    msg:retry("100ms", "not yet")
  elseif kind == "fails" and not moonpost.redis.call("GET", "$APP:mended") then
    msg:reject "not before it is mended"
  elseif begun_by and begun_by ~= BUILD then
    msg:write("HINCRBY", "$APP:handed over", kind .. " to " .. BUILD, 1)
  end
  commit(msg, "billing")
  msg:send("paid", {}, { id = msg.id, delay = kind == "parks" and "100ms" or nil })
end

local function consumer(bind, handler)
  -- A killed worker's leases lapse soon, and however often that happens on a busy machine, nothing fails for it.
  return { exchange = "$APP", bind = bind, handler = handler, retry = times(100, "100ms"), lease = "2s", crashes = 100 }
end

return {
  name = "$APP",
  partitions = 2,
  routes = {
    order = { exchange = "$APP" },
    paid = { exchange = "$APP" },
    checked = { exchange = "$APP", routing_key = "order", delivery = "check", check_after = times(100, "1s") },
  },
  consumers = {
    billing = consumer("order", bill),
    shipping = consumer("paid", function(msg) commit(msg, "shipping") end),
  },
  timers = {
    tick = { every = "1s", handler = function(tick) moonpost.redis.call("HINCRBY", "$APP:ticks", tick.time, 1) end },
  },
}
]]

-- Sends bursts until it is told to stop, or for a minute. Senders with one prefix send the same ids.
local SENDER = [[
local prefix, redis = ..., moonpost.redis.call
local KINDS = { "waits", "parks", "fails", "checked", "plain", "plain", "plain", "plain", "plain", "plain" }

-- A busy broker may nack a check. That send was not accepted, so it is repeated under its id, as a user would do.
local function send(id, kind)
  for try = 1, 20 do
    local sent, err = pcall(moonpost.send, kind == "checked" and kind or "order", { kind = kind }, { id = id })
    if sent then return redis("HSET", "$APP:accepted", id, 1) end
    assert(err.code == "refused" and try < 20, err)
    moonpost.sleep "250ms"
  end
end

for burst = 1, 600 do
  local sends = {}
  for index = 1, 20 do
    local id, kind = ("%s-%d-%d"):format(prefix, burst, index), KINDS[index % #KINDS + 1]
    sends[index] = moonpost.spawn(send, id, kind)
  end
  for _, handle in ipairs(sends) do handle:join() end
  if redis("GET", "$APP:enough") then break end
  moonpost.sleep "100ms"
end
]]

describe("a rolling upgrade under load", function()
  it("loses nothing and commits nothing twice, while each version finishes what the other began", function()
    local new, redis = support.app(APP), support.redis()
    local old, sender = builds.release(new), new:script(SENDER)
    local function key(name)
      return new.name .. ":" .. name
    end
    local function counts(name)
      local reply, found = redis("HGETALL", key(name)), {}
      for index = 1, #reply, 2 do
        found[reply[index]] = tonumber(reply[index + 1])
      end
      return found
    end
    local function await_commits(build, more)
      local target = (counts("commits")[build] or 0) + more
      support.eventually(function()
        return counts("commits")[build] >= target
      end, ("%d more commits by the %s build"):format(more, build), 60)
    end

    old:ok "declare"
    local old_worker = old:start()
    local senders = { old:spawn("exec", sender, "old"), old:spawn("exec", sender, "both") }
    await_commits("release", 200)

    new:start()
    redis("SET", key "both", 1)
    senders[3], senders[4] = new:spawn("exec", sender, "new"), new:spawn("exec", sender, "both")
    support.eventually(function()
      local handed = counts "handed over"
      for _, way in ipairs { "waits to new", "waits to release", "parks to new", "parks to release" } do
        assert.is_true((handed[way] or 0) >= 20, way)
      end
    end, "retries to pass between the versions", 60)
    for _, app in ipairs { old, new } do
      local versions = {}
      for _, worker in ipairs(app:json("status", "--json").workers) do
        versions[worker.version] = true
      end
      assert.same({ ["0.1.0"] = true, [new:ok("--version").stdout:match "%d[%d.]+"] = true }, versions)
    end

    -- Each version replays failures that either may have stored, and either may get them.
    redis("SET", key "mended", 1)
    old:ok("failed", "replay", "--all", "--limit", "10")
    new:ok("failed", "replay", "--all", "--limit", "10")
    redis("DEL", key "both")

    -- One worker of the release dies with work in hand, and another is stopped in good order.
    old_worker:kill()
    old_worker = old:start()
    await_commits("release", 100)
    assert.equal(0, old_worker:stop())
    await_commits("new", 100)
    redis("SET", key "enough", 1)
    for _, process in ipairs(senders) do
      assert.equal(0, process:wait())
    end

    local accepted = counts "accepted"
    support.eventually(function()
      new:ok("failed", "replay", "--all")
      local status = new:json("status", "--json")
      local left = status.outbox.records + status.outbox.delayed + status.failed.failed + status.failed.replaying
      for _, consumer in ipairs(status.consumers) do
        left = left + consumer.ready + consumer.retrying + consumer.running
      end
      assert.equal(0, left + status.failed.queued)
      assert.equal(redis("HLEN", key "accepted"), redis("HLEN", key "commits:shipping"))
    end, "all work to end", 60)
    assert.same(accepted, counts "commits:billing")
    assert.same(accepted, counts "commits:shipping")
    assert.is_not_nil(next(counts "ticks"))
    for time, runs in pairs(counts "ticks") do
      assert.equal(1, runs, "runs of the tick at " .. time)
    end
  end)
end)
