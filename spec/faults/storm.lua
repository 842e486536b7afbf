-- A storm: messages flow through a sender and two workers, while faults that a seed picks strike them, their servers
-- and their links. It goes in rounds of up to three faults at once, and after each it times the recovery.

local CATALOGUE = require "spec.faults.catalogue"
local Load = require "spec.faults.load"
local Random = require "moonpost.testing.random"
local checkout = require "spec.faults.checkout"
local keys = require "spec.faults.keys"
local support = require "spec.support"
local task = require "moonpost.async.task"

local LEASE, HEARTBEAT, LONG_SECONDS = "2s", "?heartbeat=1", 2.5
-- More than a round's faults can spend of it, since each returns a message once or twice.
local POLICY = '{"delivery-limit":6}'
-- After a crash, RabbitMQ can hold due retries in their wait queue until this timeout, which is three minutes by default.
local ADVANCED_CONFIG = "[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, 3000}]}].\n"
local PROCESSES = { "direct", "proxied", "sender" }

local Rig = {}
Rig.__index = Rig

-- The sender and one worker reach the servers through proxies.
function Rig.new(harsh)
  -- The promises hold as long as the servers keep what they acknowledged, which this Redis does.
  local self = setmetatable({ redis = support.servers.redis { config = { "appendfsync always" } } }, Rig)
  self.rabbitmq = support.servers.rabbitmq()
  self.amqp_link, self.redis_link = support.proxy(self.rabbitmq.url), support.proxy(self.redis.url)
  self.load = Load.new {
    env = {
      MOONPOST_AMQP_URL = self.rabbitmq.url .. HEARTBEAT,
      MOONPOST_REDIS_URL = self.redis.url,
      MOONPOST_REVIEW_INTERVAL = harsh and "1s" or nil,
    },
    harsh = harsh,
    keys = true,
    lease = LEASE,
    redis = function()
      return self.redis.url
    end,
  }
  if harsh then
    assert(self.rabbitmq:ctl("set_operator_policy", "limit", ".", POLICY, "--apply-to", "queues"))
  end
  support.write(self.rabbitmq.folder .. "/advanced.config", ADVANCED_CONFIG)
  -- A quorum queue that RabbitMQ 3.10 made just before a kill can come back unusable; a clean stop writes it down.
  assert(self.rabbitmq:restart())
  for _, name in ipairs(PROCESSES) do
    self:launch(name)
  end
  return self
end

function Rig:launch(name)
  local env = { MOONPOST_AMQP_URL = self.amqp_link.url .. HEARTBEAT, MOONPOST_REDIS_URL = self.redis_link.url }
  self[name] = name == "sender" and self.load:sender(env) or self.load:worker(name == "proxied" and env or nil)
end

-- Deals the faults like cards, so that each kind comes as often as the others. A round has one fault to a target,
-- and none beside one that must come `alone`.
local function plan(count, random, names)
  local rounds, deck = {}, {}
  while count > 0 do
    for _, fault in ipairs(deck[1] and {} or CATALOGUE) do
      if not names or names[fault.name] then
        table.insert(deck, random:between(1, #deck + 1), fault)
      end
    end
    local round, struck, size = {}, {}, math.min(count, random:between(1, 3))
    for index = #deck, 1, -1 do
      local fault = deck[index]
      if #round < size and not struck[fault.target] and not (round[1] and (fault.alone or round[1].alone)) then
        struck[fault.target], round[#round + 1] = true, table.remove(deck, index)
      end
    end
    rounds[#rounds + 1], count = round, count - #round
  end
  return rounds
end

-- Returns the seconds from the end of the faults until all that was accepted by then had settled; nil if it never did.
function Rig:round(faults, share, random)
  local load, now, ends, seconds = self.load, task.current().loop.now, {}, 0.2 + random:fraction()
  -- Every fault strikes a part that has just been let go, and a last part shows that sending works again.
  local part = share // (#faults + 1)
  for index, fault in ipairs(faults) do
    local progress = (fault.target == "sender" or random:fraction() < 0.3) and load.accepted or load.runs
    local mark, deadline = progress(load) + random:between(1, part // 2), now() + (index == 1 and 2 or 0.3)
    load:release(part)
    while progress(load) < mark and now() < deadline do
      task.sleep(0.002)
    end
    ends[index], seconds =
      fault.strike(self, random), math.max(seconds, fault.seconds or fault.long and LONG_SECONDS or 0)
  end
  task.sleep(seconds)
  for _, finish in ipairs(ends) do
    finish()
  end
  local ended, accepted = now(), load:accepted()
  load:release(share - #faults * part)
  local recovery = load:settle(accepted + 1) and now() - ended
  for _, name in ipairs(PROCESSES) do
    assert(not self[name]:status(), ("`%s` ended by itself"):format(self[name].title))
  end
  return recovery and load:settle() and recovery or nil
end

-- Options: `messages`, `faults`, `seed`; `harsh`, for a harsh load under a low delivery limit, which some faults need;
-- `only`, a set of faults' names; and `on_round(names, recovery)`.
-- Returns the load's tally, with those of its `keys` and its `checkout`, the count of `faults` that struck, their `recoveries`, and `stuck` if one never came.
return function(options)
  local random, rig = Random.new(options.seed), Rig.new(options.harsh)
  local rounds, recoveries, struck, stuck = plan(options.faults, random, options.only), {}, 0, false
  for index, faults in ipairs(rounds[1] and rounds or { {} }) do
    local names = {}
    for at, fault in ipairs(faults) do
      names[at] = fault.name
    end
    local share = options.messages * index // math.max(1, #rounds) - rig.load.released
    recoveries[index], struck = rig:round(faults, share, random), struck + #faults
    stuck = not recoveries[index]
    if options.on_round then
      options.on_round(table.concat(names, ", "), recoveries[index])
    end
    if stuck then
      break
    end
  end
  if stuck then
    local status, queues =
      rig.load.app:run "status",
      rig.rabbitmq:ctl("list_queues", "name", "messages", "messages_unacknowledged", "consumers")
    support.on_failure("the status, and the broker's queues", function()
      return status.stdout .. status.stderr .. (queues or "")
    end)
  end
  local keyed = not stuck and keys(rig.load)
  local orders = not stuck and checkout.tally(rig.load)
  local tally = stuck and rig.load:count() or rig.load:tally()
  tally.keys, tally.checkout = keyed or {}, orders or {}
  for _, broken in ipairs { tally.keys, tally.checkout } do
    table.move(broken, 1, #broken, #tally.examples + 1, tally.examples)
  end
  tally.leftovers = not stuck and options.harsh and rig.load:leftovers() or nil
  tally.faults, tally.recoveries, tally.stuck = struck, recoveries, stuck
  return tally
end
