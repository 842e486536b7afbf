-- What each kind of fault does to the worker, and the link, whose traffic has set it off.

local list = require "moonpost.testing.list"
local releases = require "moonpost.simulation.releases"
local reload = require "moonpost.worker.reload"
local text = require "moonpost.text"
local waiting = require "moonpost.simulation.waiting"

local HOUR = 3600
-- Longer than a worker waits before it cleans up after an earlier version.
local CLEANUP_SECONDS = 7

---Each may return the seconds by which the item that set it off is held up.
---@type table<string, fun(faults: moonpost.simulation.Faults, member: moonpost.testing.Member, link: moonpost.testing.Link): number?>
local strikes = { canary = releases.canary, rollback = releases.rollback }

function strikes.crash(faults, member, link)
  faults:say("%s is killed", member.machine.name)
  if faults.random:chance(0.5) then
    link:cut()
  end
  faults:replace(member)
end

function strikes.restart(faults, member)
  if member.started and not faults.told_to_stop[member] then
    faults.told_to_stop[member] = true
    faults:say("%s is told to stop", member.machine.name)
    member.machine.loop:spawn(function()
      member.worker:stop()
      faults.run.world:after(0, function()
        if member.machine.alive then
          faults:replace(member)
        end
      end)
    end)
  end
end

function strikes.pause(faults, member)
  local machine, seconds = member.machine, faults.run.lease * (1 + faults.random:fraction())
  if not machine.paused then
    faults:say("%s is paused for %.3fs", machine.name, seconds)
    machine:pause()
    if faults.random:chance(0.7) then
      -- As its missed heartbeats would in time. Others then get its messages while it still has them.
      faults:say("rabbitmq drops the connections of %s", machine.name)
      for _, link in ipairs(list.copy(machine.links)) do
        if link.protocol == "amqp" then
          link:cut()
        end
      end
    end
    faults:last(seconds, function()
      machine:resume()
    end)
    return faults.random:chance(0.5) and seconds or nil
  end
end

function strikes.cut(faults, member, link)
  faults:say("a connection of %s to %s is cut, and what was on its way is lost", member.machine.name, link.address)
  link:cut()
end

function strikes.silence(faults, member, link)
  local seconds = faults.random:chance(0.1) and 7 or faults:span()
  faults:say("a connection of %s to %s is silent for %.3fs", member.machine.name, link.address, seconds)
  link:silence()
  faults:last(seconds, function()
    link:restore()
  end)
end

function strikes.outage(faults)
  local run, seconds = faults.run, faults:span()
  local server, name = run.redis, "redis" ---@type moonpost.testing.Server, string
  if faults.random:chance(0.5) then
    server, name = run.broker, "rabbitmq"
  end
  faults:say("%s is down for %.3fs", name, seconds)
  -- Not at once, since the server may be in the middle of a command.
  run.world:after(0, server.down, server)
  faults:last(seconds, function()
    server:up()
  end)
end

function strikes.block(faults)
  local run, seconds, broker = faults.run, faults:span(), faults.random:chance(0.5)
  faults:say(broker and "rabbitmq blocks publishers for %.3fs" or "redis is out of memory for %.3fs", seconds)
  run.world:after(0, function()
    if broker then
      run.broker:block()
    else
      run.redis.condition = "full"
    end
  end)
  faults:last(seconds, function()
    if broker then
      run.broker:unblock()
    else
      run.redis.condition = nil
    end
  end)
end

for kind, fates in pairs {
  nack = { "nack", "nack-kept" },
  ["return"] = { "return" },
  duplicate = { "duplicate" },
} do
  strikes[kind] = function(faults)
    local fate = faults.random:pick(fates)
    for _ = 1, faults.random:pick { 1, 1, 2, 4, 8 } do
      faults.fates[#faults.fates + 1] = fate
    end
  end
end

function strikes.purge(faults)
  faults.purges = faults.purges + faults.random:between(1, 2)
end

function strikes.clock(faults, member)
  local seconds = faults.random:pick { -HOUR, HOUR }
  if faults.random:chance(0.5) then
    faults:say("the clock of %s steps by %+ds", member.machine.name, seconds)
    return member.machine:step_clock(seconds)
  end
  faults:say("the clock of redis steps by %+ds", seconds)
  faults.run.redis:step_clock(seconds)
  if seconds < 0 then
    -- Left behind, it would only hold all that is due for an hour.
    faults:last(faults:span(), function()
      faults:say("the clock of redis steps by %+ds", -seconds)
      faults.run.redis:step_clock(-seconds)
    end)
  end
end

function strikes.reload(faults, member)
  if member.started then
    faults:say("%s reloads", member.machine.name)
    member.machine.loop:spawn(reload.run, member.worker)
  end
end

function strikes.hold(faults)
  local run = faults.run
  local names = text.keys(run.app.consumers)
  local name, seconds = names[1] and faults.random:pick(names), faults:span()
  local function set(paused)
    run.reader.control:pause(name, paused, math.huge)
    for _, member in ipairs(run.fleet.members) do
      if member.started and faults.random:chance(0.8) then
        member.worker.presence:refresh() -- Its next beat comes now, and not within the second.
      end
    end
  end
  if name then
    faults:say("an operator pauses %s for %.3fs", name, seconds)
    run.world:after(0, set, true)
    faults:last(seconds, function()
      set(false)
    end)
  end
end

function strikes.interrupt(faults, member)
  local run, random = faults.run, faults.random
  faults:last(faults:span() / 4, function()
    local waiters = waiting.list(run)
    if waiters[1] and member.started and member.machine.alive then
      local waiter, kind = random:pick(waiters), random:pick { "woken", "cancelled", "undone", "undone" }
      faults:say("an operator ends wait %s of %s: %s", waiter.wait.name, waiter.story.id, kind)
      waiting.interrupt(member.worker, waiter, kind)
    end
  end)
end

function strikes.doubt(faults)
  local queues, seconds = faults.run.broker.queues, 1 + faults:span()
  local function set(doubtful)
    for _, queue in pairs(queues) do
      queue.doubtful = doubtful
    end
  end
  faults:say("every queue reports 0 messages and 0 consumers for %.3fs", seconds)
  set(true)
  faults:attend(seconds)
  faults:last(seconds, function()
    set(nil)
  end)
end

-- The first worker reloads at once, and each of the others in its own time. Any that starts has the next version.
function strikes.deploy(faults, first)
  local run = faults.run
  if faults.deployed or not run.next_app then
    return
  end
  faults.deployed, run.fleet.options.app = true, run.next_app
  for place in ipairs(run.fleet.members) do
    faults:last(place == first.place and 0 or faults:span(), function()
      local member = run.fleet.members[place]
      if member.worker and member.machine.alive and member.worker.options.app ~= run.next_app then
        faults:say("%s reloads the app's next version", member.machine.name)
        member.worker.options.app = run.next_app
        member.machine.loop:spawn(reload.run, member.worker)
      end
      faults:attend(CLEANUP_SECONDS)
    end)
  end
end

return strikes
