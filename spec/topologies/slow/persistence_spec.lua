-- Measures what Redis forgets of what it has acknowledged. Every send here is delayed, so that Redis alone holds it, as
-- it holds any send while the broker is away.

local clusters = require "spec.topologies.clusters"
local support = require "spec.support"
local task = require "moonpost.async.task"

local APP = 'return { name = "$APP", routes = { job = { exchange = "$APP" } } }'
local SENDER = [[
  local file, number = assert(io.open("accepted", "a")), 0
  file:setvbuf "no"
  for _ = 1, 10 do
    moonpost.spawn(function()
      while true do
        number = number + 1
        local id = number
        moonpost.send("job", {}, { id = "<" .. id .. ">", delay = "1h" })
        file:write(id, "\n")
        moonpost.sleep "5ms"
      end
    end)
  end
  moonpost.sleep "5m"
]]

-- Starts sending, and returns after about three seconds of it.
local function start_sending(url)
  local app = support.app(APP, { MOONPOST_REDIS_URL = url })
  local sender = app:spawn("exec", app:script(SENDER))
  support.eventually(function()
    return app:read "accepted" ~= ""
  end, "a first send")
  local started = task.current().loop.now()
  task.sleep(3.5)
  return { app = app, sender = sender, started = started }
end

local function stop_sending(run)
  run.seconds = task.current().loop.now() - run.started
  run.sender:kill()
end

-- Looks for each accepted id in the outbox's records. Returns how many are missing, and how many were accepted.
local function count_lost(run, server, title)
  local kept, accepted, lost = {}, 0, 0
  for _, record in ipairs(support.redis(server.url)("HVALS", ("{%s:0}:outbox"):format(run.app.name))) do
    kept[record:match ".*<(%d+)>"] = true
  end
  for id in run.app:read("accepted"):gmatch "(%d+)\n" do
    accepted, lost = accepted + 1, lost + (kept[id] and 0 or 1)
  end
  print(
    ("     %-44s lost %5d of %5d, about %.1fs of sends"):format(title, lost, accepted, run.seconds * lost / accepted)
  )
  assert.is_true(accepted > 0)
  return lost, accepted
end

local function cut_to_synced(server)
  local file = server.folder .. "/appendonlydir/appendonly.aof.1.incr.aof"
  local inode, size = support.run({ "stat", "-c", "%i", file }).stdout:match "%d+", "0"
  for synced, bytes in support.read(server.folder .. "/synced"):gmatch "(%d+) (%d+)\n" do
    size = synced == inode and bytes or size
  end
  assert.equal(0, support.run({ "truncate", "-c", "-s", size, file }).status)
end

describe("what Redis forgets", function()
  local library
  setup(function()
    library = support.folder() .. "/synced.so"
    assert.equal(0, support.run({ "cc", "-shared", "-fPIC", "spec/topologies/slow/synced.c", "-o", library }).status)
  end)

  for _, case in ipairs {
    { "no persistence", { "appendonly no" }, kill = "all" },
    { "snapshots, save 2 1", { "appendonly no", "save 2 1" }, kill = "a part" },
    { "appendfsync no", { "appendfsync no" }, kill = "nothing", power = "all" },
    { "appendfsync everysec", { "appendfsync everysec" }, kill = "a part", power = "a part" },
    { "appendfsync always", { "appendfsync always" }, kill = "nothing", power = "nothing" },
  } do
    for _, blow in ipairs { "kill", case.power and "power" } do
      local title = ("%s, %s"):format(case[1], blow == "kill" and "kill -9" or "power cut")
      it(("with %s is %s"):format(title, case[blow] == "a part" and "at most a part" or case[blow]), function()
        local server = support.servers.redis { config = case[2], env = { LD_PRELOAD = library } }
        local run = start_sending(server.url)
        server:kill()
        stop_sending(run)
        if blow == "power" then
          cut_to_synced(server)
        end
        local lost, accepted = count_lost(run, assert(server:start()), title)
        assert.is_true(lost <= ({ nothing = 0, ["a part"] = accepted - 1, all = accepted })[case[blow]])
        assert.equal(case[blow] == "all", lost == accepted)
      end)
    end
  end

  for _, case in ipairs {
    { "a replica that keeps up", options = "", lag = 0 },
    { "a replica cut off for 1s", options = "", lag = 1, loses = true },
    { "a replica cut off for 1s, replicas=1", options = "?replicas=1", lag = 1, loses = false },
  } do
    it("in a failover to " .. case[1], function()
      local primary = clusters.redis()
      local link = support.proxy(primary.url)
      local replica = clusters.replica(link.port)
      local run = start_sending(primary.url .. case.options)
      if case.lag > 0 then
        link:silence()
        task.sleep(case.lag)
      end
      primary:kill()
      stop_sending(run)
      support.redis(replica.url)("REPLICAOF", "NO", "ONE")
      local lost, accepted = count_lost(run, replica, case[1])
      assert.is_true(lost < accepted and (case.loses == nil or case.loses == (lost > 0)))
    end)
  end
end)
