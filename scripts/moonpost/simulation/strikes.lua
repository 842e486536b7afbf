-- What each kind of fault does to the worker, and the link, whose traffic has set it off.

local list = require "moonpost.testing.list"
local reload = require "moonpost.worker.reload"

local HOUR = 3600

---Each may return the seconds by which the item that set it off is held up.
---@type table<string, fun(faults: moonpost.simulation.Faults, member: moonpost.testing.Member, link: moonpost.testing.Link): number?>
local strikes = {}

function strikes.crash(faults, member, link)
  faults:say("%s is killed", member.machine.name)
  if faults.random:chance(0.5) then
    link:cut()
  end
  faults:replace(member)
end

function strikes.restart(faults, member)
  if member.started and not member.worker.stopping then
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

return strikes
