-- The faults of a storm. Each one strikes its target, and returns the function that ends it.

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

-- A `long` fault lasts until leases have lapsed and heartbeats were missed.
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
}
