-- What all of an app's workers share: who is alive, reload requests, pauses, ticks, limits and totals.
-- It lives in partition 0. A call with a deadline raises if Redis stays away until then.

local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local json = require("moonpost.native").json

local milliseconds = duration.milliseconds

local REFUSALS = { OOM = true, MISCONF = true, NOREPLICAS = true, READONLY = true }

---@class moonpost.Counts
---@field now number By Redis's clock, in Unix seconds.
---@field outbox integer Records that are neither delayed sends nor parked.
---@field parked integer Retries that wait in the outbox, and are not yet due.
---@field outbox_due? number When the first record of any kind is due.
---@field resent integer Unresolved failure records whose id was sent again.
---@field outbox_since? number When the one that is due first was accepted, in Unix seconds.
---@field refusal? string Why Redis, although it answers, takes no writes.
---@field delayed integer
---@field failed integer
---@field replaying integer
---@field success integer
---@field sent integer Since the app began, as are the counts of each consumer.
---@field consumers table<string, moonpost.ConsumerCounts>

---@class moonpost.ConsumerCounts
---@field done? integer
---@field duplicate? integer
---@field retried? integer
---@field failed? integer
---@field resent? integer
---@field lost? integer
---@field deferrals? integer
---@field missing? integer Those of the lost that have neither come back nor been freed. Like `parked`, it is of now.
---@field parked? integer

---@class moonpost.ReloadRequest
---@field token string
---@field test? boolean
---@field release? string Code that the workers have kept, in place of their files.
---@field rollback? boolean

---@class moonpost.News
---@field reload? moonpost.ReloadRequest
---@field paused string[]
---@field lines string[]
---@field timers string[]
---@field workflows string[]
---@field canary? moonpost.CanaryOrder
---@field canary_lasts number Seconds.

---@class moonpost.Control
---@field private ledger moonpost.Ledger
local Control = {}
Control.__index = Control

---@param ledger moonpost.Ledger
---@return moonpost.Control
function Control.new(ledger)
  return setmetatable({ ledger = ledger }, Control)
end

---Works in a full Redis too.
---@private
---@param deadline number
---@param verb "SADD"|"SREM"
---@param key string
---@param value string
function Control:write(deadline, verb, key, value)
  errors.check(self.ledger:send(self.ledger:command("control", 0, verb, key, value), deadline))
end

---@param id string
---@param report table? Nil to leave.
---@param lasts number
---@param deadline? number
---@return moonpost.News?
function Control:announce(id, report, lasts, deadline)
  local command =
    self.ledger:command("presence", 0, id, report and assert(json.encode(report)) or "", milliseconds(lasts))
  local reply = self.ledger:send(command, deadline)
  return reply
    and {
      reload = reply[1] and json.decode(reply[1]) or nil,
      paused = reply[2],
      lines = reply[3],
      timers = reply[4],
      workflows = reply[5],
      canary = reply[6] and json.decode(reply[6]) or nil,
      canary_lasts = (reply[7] or 0) / 1000,
    }
end

---@param deadline number
---@return moonpost.WorkerReport[]
function Control:workers(deadline)
  local reports = json.array {}
  for _, encoded in ipairs(errors.check(self.ledger:send(self.ledger:command("workers", 0), deadline))) do
    reports[#reports + 1] = encoded and json.decode(encoded) or nil
  end
  table.sort(reports, function(a, b)
    return a.id < b.id
  end)
  return reports
end

---@param deadline number
---@return moonpost.ReloadRequest? request The newest.
function Control:reload_request(deadline)
  local reply = self.ledger:send({ "GET", self.ledger:prefix(0) .. "reload" }, deadline)
  return reply and json.decode(reply) or nil
end

---@param action "start"|"hold"|"promote"|"drop"|"request" See redis/canary.lua.
---@param order? moonpost.CanaryOrder
---@param lasts number
---@param request? moonpost.ReloadRequest
---@param deadline number
---@return boolean ours False if the order in Redis is not this one.
function Control:canary(action, order, lasts, request, deadline)
  local encoded, asked = order and assert(json.encode(order)) or "", request and assert(json.encode(request)) or ""
  local command = self.ledger:command("canary", 0, action, encoded, milliseconds(lasts), asked)
  return errors.check(self.ledger:send(command, deadline)) == 1
end

---It ends any canary.
---@param request moonpost.ReloadRequest
---@param deadline number
function Control:request_reload(request, deadline)
  self:canary("request", nil, 0, request, deadline)
end

---@param consumer string
---@param paused boolean
---@param deadline number
function Control:pause(consumer, paused, deadline)
  self:write(deadline, paused and "SADD" or "SREM", "paused", consumer)
end

---@private
---@param key string
---@param deadline number
---@return table<string, true>
function Control:members(key, deadline)
  local members = {}
  for _, name in ipairs(errors.check(self.ledger:send({ "SMEMBERS", self.ledger:prefix(0) .. key }, deadline))) do
    members[name] = true
  end
  return members
end

---@param deadline number
---@return table<string, true>
function Control:paused(deadline)
  return self:members("paused", deadline)
end

---@param mark "paused"|"asked" The second is for one run, now.
---@param timer string
---@param on boolean
---@param deadline number
function Control:mark_timer(mark, timer, on, deadline)
  self:write(deadline, on and "SADD" or "SREM", "timers:" .. mark, timer)
end

---@param mark "paused"|"asked"
---@param deadline number
---@return table<string, true> timers Those that have it.
function Control:timers(mark, deadline)
  return self:members("timers:" .. mark, deadline)
end

---Lets one worker at a time do some work. It may lapse meanwhile, so it must only spare effort.
---@param name string
---@param seconds number After which it lapses.
---@return fun()? finish Nil if another has the turn, or Redis is away.
function Control:take_turn(name, seconds)
  local ledger = self.ledger
  local key, lapse = ledger:prefix(0) .. "turn:" .. name, ledger.loop.now() + seconds
  local taken = ledger:send({ "SET", key, "", "NX", "PX", milliseconds(seconds) }, ledger.loop.now() + 1)
  return taken
      and function()
        if ledger.loop.now() < lapse then
          ledger:send({ "UNLINK", key }, ledger.loop.now() + 1)
        end
      end
    or nil
end

---@param timer string
---@param last? integer|"asked" To take the tick that follows this one, or the run that an operator has asked for.
---@return boolean ours
---@return integer last Unix milliseconds, by Redis's clock.
---@return integer now
function Control:tick(timer, last)
  local reply = self.ledger:call("tick", 0, timer, last or "", self.ledger.ids:token())
  return reply[1] == 1, reply[2], reply[3]
end

---@param spec moonpost.ConsumerSpec
---@param wanted integer
---@return integer granted
---@return ""|"breaker"|"probe"|"rate" reason
---@return number wait
function Control:admit(spec, wanted)
  local rate = spec.rate or { limit = 0, per = 0 }
  local probe = spec.breaker and milliseconds(math.min(spec.timeout, 60) + 1) or 0
  local reply = self.ledger:call("admit", 0, spec.name, wanted, rate.limit, milliseconds(rate.per), probe)
  return reply[1], reply[2], reply[3] / 1000
end

---@param name string
---@param breaker { failures: integer, cooldown: number }
---@param outcomes string See redis/breaker.lua.
---@return number? open Seconds for which it stays open.
function Control:feed_breaker(name, breaker, outcomes)
  local open = self.ledger:call("breaker", 0, name, breaker.failures, milliseconds(breaker.cooldown), outcomes)
  return open >= 0 and open / 1000 or nil
end

---@param deadline number
---@return moonpost.Counts
function Control:counts(deadline)
  local ledger = self.ledger
  local counts = { outbox = 0, delayed = 0, failed = 0, replaying = 0, success = 0, sent = 0, consumers = {} }
  counts.parked, counts.resent = 0, 0
  for partition = 0, ledger.partitions - 1 do
    local reply = errors.check(ledger:send(ledger:command("counts", partition), deadline))
    local due = tonumber(reply[8])
    counts.outbox_due = due and math.min(due / 1000, counts.outbox_due or math.huge) or counts.outbox_due
    counts.now, counts.parked, counts.resent = reply[9] / 1000, counts.parked + reply[10], counts.resent + reply[11]
    counts.refusal = counts.refusal or (REFUSALS[reply[12]:match "^%u+"] and reply[12])
    reply[1] = math.max(0, reply[1] - reply[2] - reply[10])
    for index, name in ipairs { "outbox", "delayed", "failed", "replaying", "success" } do
      counts[name] = counts[name] + reply[index]
    end
    for at = 1, #reply[6], 2 do
      local field, amount = reply[6][at], tonumber(reply[6][at + 1])
      local outcome, name = field:match "^(%a+):(.+)$"
      if name then
        counts.consumers[name] = counts.consumers[name] or {}
        counts.consumers[name][outcome] = (counts.consumers[name][outcome] or 0) + amount
      elseif field == "sent" then
        counts.sent = counts.sent + amount
      end
    end
    local since = #reply[7] == 8 and string.unpack(">I6", reply[7], 3) / 1000 or 0
    counts.outbox_since = since > 0 and reply[1] > 0 and math.min(since, counts.outbox_since or since)
      or counts.outbox_since
  end
  return counts
end

return Control
