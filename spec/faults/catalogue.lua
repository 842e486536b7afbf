-- The faults of a storm. Each one strikes its target, and returns the function that ends it.

local support = require "spec.support"

local function restart_of(target, how)
  return function(rig)
    rig[target][how](rig[target])
    return function()
      assert(rig[target]:start())
    end
  end
end

local function freeze_of(target)
  return function(rig)
    rig[target]:signal "STOP"
    return function()
      rig[target]:signal "CONT"
    end
  end
end

local function end_of(target, how)
  return function(rig)
    local process = rig[target]
    local status = process[how](process)
    assert(how == "kill" or status == 0, "a worker did not stop cleanly: " .. process:log():sub(-2000))
    return function()
      rig:launch(target)
    end
  end
end

local function cut_of(target)
  return function(rig)
    rig[target]:cut()
    return function()
      rig[target]:restore()
    end
  end
end

-- What was held back is then dropped. With "down", the server has acted on requests whose replies never come.
local function silence_of(target, direction)
  return function(rig, random)
    rig[target]:silence(direction, random:between(0, 20000))
    return function()
      rig[target]:cut()
      rig[target]:restore()
    end
  end
end

local function memory_alarm(rig)
  assert(rig.rabbitmq:ctl("set_vm_memory_high_watermark", "0.0001"))
  return function()
    assert(rig.rabbitmq:ctl("set_vm_memory_high_watermark", "0.4"))
  end
end

-- The app and the sender look for these files.
local function while_there_is(file)
  return function(rig)
    local path = rig.load.app:write(file, "yes")
    return function()
      assert(os.remove(path))
    end
  end
end

local function pause(rig)
  rig.load.app:ok("pause", "work")
  return function()
    rig.load.app:ok("resume", "work")
  end
end

-- It outlasts the policy, and the slow retries outlast both.
local function expiring_wait_queues(rig)
  assert(rig.rabbitmq:ctl("set_policy", "expiry", "\\.wait\\.", '{"expires":8000}', "--apply-to", "queues"))
  return function()
    assert(rig.rabbitmq:ctl("clear_policy", "expiry"))
  end
end

-- A quorum queue whose leader does not answer reports 0 messages and 0 consumers.
local function stalled_leader(rig)
  local queue = ("'%%2F_%s.work%s'"):format(rig.load.app.name, rig.next_version and "-next" or "")
  assert(
    rig.rabbitmq:ctl("eval", ("sys:suspend(%s), timer:apply_after(2500, sys, resume, [%s])."):format(queue, queue))
  )
  return function() end
end

-- The consumer gets another queue and other bindings, or its first ones again: on one worker, and later on the other.
local function deploy(rig)
  local path = rig.load.app:write("next_version", "yes")
  assert(not rig.next_version or os.remove(path))
  rig.next_version = not rig.next_version
  rig.direct:signal "HUP"
  return function()
    rig.proxied:signal "HUP"
  end
end

-- The pause keeps the replay in its queue until the discard is answered.
local function discard_replay(rig)
  local app, load = rig.load.app, rig.load
  local id = "operated-" .. load.released
  local function await_failure(pattern)
    support.eventually(function()
      local record = app:json("failed", "list", id, "--json")[1]
      return record.status == "failed" and record.error:find(pattern)
    end, "the failure of " .. id)
  end
  app:ok("send", "neighbour", ('{"number":%d}'):format(load.released), "--id", id)
  await_failure "as planned"
  app:ok("pause", "neighbour")
  local runs = #app:read "operated"
  app:ok("failed", "replay", id)
  local refused = app:run("failed", "discard", id).status ~= 0
  return function()
    app:ok("resume", "neighbour")
    await_failure ""
    assert((#app:read "operated" > runs) == refused, "a replay must run if its discard was refused, and only then")
  end
end

-- A `long` fault lasts until leases have lapsed and heartbeats were missed. One that comes `alone` needs the workers
-- and the servers to be there.
return {
  { name = "kill -9 worker", target = "direct", strike = end_of("direct", "kill") },
  { name = "kill -9 proxied worker", target = "proxied", strike = end_of("proxied", "kill") },
  { name = "kill -9 sender", target = "sender", strike = end_of("sender", "kill") },
  { name = "SIGTERM worker", target = "direct", strike = end_of("direct", "stop") },
  { name = "SIGSTOP worker", target = "direct", strike = freeze_of "direct", long = true },
  { name = "SIGSTOP sender", target = "sender", strike = freeze_of "sender", long = true },
  { name = "kill -9 Redis", target = "redis", strike = restart_of("redis", "kill") },
  { name = "restart Redis", target = "redis", strike = restart_of("redis", "stop") },
  { name = "SIGSTOP Redis", target = "redis", strike = freeze_of "redis", long = true },
  { name = "kill -9 RabbitMQ", target = "rabbitmq", strike = restart_of("rabbitmq", "kill") },
  { name = "restart RabbitMQ", target = "rabbitmq", strike = restart_of("rabbitmq", "stop") },
  { name = "SIGSTOP RabbitMQ", target = "rabbitmq", strike = freeze_of "rabbitmq", long = true },
  { name = "memory alarm", target = "rabbitmq", strike = memory_alarm },
  { name = "cut AMQP", target = "amqp_link", strike = cut_of "amqp_link" },
  { name = "silence AMQP", target = "amqp_link", strike = silence_of("amqp_link", "both"), long = true },
  { name = "lose AMQP replies", target = "amqp_link", strike = silence_of("amqp_link", "down") },
  { name = "cut Redis", target = "redis_link", strike = cut_of "redis_link" },
  { name = "silence Redis", target = "redis_link", strike = silence_of("redis_link", "both"), long = true },
  { name = "lose Redis replies", target = "redis_link", strike = silence_of("redis_link", "down") },
  { name = "open breaker", target = "breaker", strike = while_there_is "broken", long = true },
  { name = "spinning neighbour", target = "neighbour", strike = while_there_is "spin", long = true },
  { name = "greedy neighbour", target = "neighbour", strike = while_there_is "greed", long = true },
  { name = "two versions", target = "direct", strike = deploy, long = true },
  { name = "SIGTERM proxied worker", target = "proxied", strike = end_of("proxied", "stop") },
  { name = "pause", target = "operator", strike = pause, alone = true },
  { name = "discard a replay", target = "operator", strike = discard_replay, alone = true },
  { name = "policy expires", target = "rabbitmq", strike = expiring_wait_queues, alone = true, seconds = 10 },
  { name = "stall a queue's leader", target = "rabbitmq", strike = stalled_leader, long = true },
}
