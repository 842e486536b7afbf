-- The seed's choices: how long each item takes to cross a link, and which fault strikes when.
--
-- Faults are timed by traffic and not by the clock, so they land between the steps of the protocol at any time scale.
-- Each seed uses only a few kinds, which lets a rare sequence of one kind come up.

local conditions = require "moonpost.simulation.conditions"
local list = require "moonpost.testing.list"
local scripts = require "moonpost.ledger.scripts"
local strikes = require "moonpost.simulation.strikes"

local MOST_FAULTS, LONGEST_LAG = 8, 0.05
-- The faults of a workload with more jobs than this come further apart, so that they reach its end too.
local FEW_JOBS = 8
-- How much an item counts towards the next fault. Each seed draws a weight for each subject, and so has its favourites.
local WEIGHTS, IDLE_WEIGHT = { 0.2, 0.2, 0.5, 1, 15 }, 0.02
local FAVOURED = { crash = true, pause = true, cut = true }
local STALLING = { pause = true, cut = true, silence = true, outage = true, block = true, clock = true }
local REVIEWED = { doubt = true, deploy = true, canary = true, rollback = true }
local BUSY = { ["basic.publish"] = true, ["basic.ack"] = true, deliver = true, confirm = true }
local POLLS = {}
for name in
  ("canary counts hooks_claim outbox_claim overdue presence sweep tick workers waits_take waits_deadlines"):gmatch "%S+"
do
  POLLS[name] = true
end

---@class moonpost.simulation.Faults
---@field open integer Faults that have begun and not ended.
---@field items integer How many have entered a link.
---@field busy_at number When the last item entered that was no part of a handshake or a poll.
---@field struck table<string, integer> By kind.
---@field spans moonpost.simulation.Span[] When each was under way.
---@field stalls moonpost.simulation.Span[] Those that can keep a live worker from renewing its leases.
---@field longest_stride number For how long polls may be skipped.
---@field discards? boolean The operator discards records soon after replaying them.
---@field told_to_stop table<moonpost.testing.Member, true>
---@field deployed? boolean
---@field run moonpost.simulation.Run
---@field random moonpost.testing.Random
---@field package kinds string[]
---@field package conditions moonpost.simulation.Condition[]
---@field package left integer
---@field package gap number
---@field package countdown number
---@field package lag number The chance that an item is delayed.
---@field fates string[] What becomes of the next publishes.
---@field purges integer
---@field package weights table<string?, number>
---@field package asked table<moonpost.testing.Link, string> The subject of its last request, and so of the reply.
local Faults = {}
Faults.__index = Faults

---@param format string
---@param ... any
function Faults:say(format, ...)
  self.run.trace:add("FAULT", format, ...)
end

---Keeps polls on time for a while, as traffic does.
---@param seconds number
function Faults:attend(seconds)
  self.busy_at = math.max(self.busy_at, self.run.world.now + seconds)
end

---@param seconds number
---@param finish fun()
function Faults:last(seconds, finish)
  local world = self.run.world
  self.open, self.spans[#self.spans + 1] = self.open + 1, { from = world.now, to = world.now + seconds }
  world:after(seconds, function()
    self.open = self.open - 1
    self:attend(0)
    finish()
  end)
end

---@return number seconds From a small part of the app's longest lease to four times that lease.
function Faults:span()
  return self.run.lease * 4 * self.random:fraction() ^ 2
end

---@param member moonpost.testing.Member
function Faults:replace(member)
  member.machine:kill()
  self:last(self.random:chance(0.5) and self:span() or 0, function()
    self.run.fleet:start(member.place)
  end)
end

---The others are left out, since an app that is sound may not be ready for them.
Faults.DEFAULT = {
  "crash",
  "restart",
  "pause",
  "cut",
  "silence",
  "outage",
  "block",
  "nack",
  "return",
  "duplicate",
  "purge",
  "clock",
  "reload",
}

---Those that bear on any app.
Faults.KINDS =
  { "hold", "doubt", "deploy", "canary", "rollback", "limit", "expires", "discard", table.unpack(Faults.DEFAULT) }
Faults.WITH_WORKFLOWS = { "interrupt", table.unpack(Faults.KINDS) }

---@param run moonpost.simulation.Run
---@param allowed string[]
---@return moonpost.simulation.Faults
function Faults.new(run, allowed)
  local random = run.world.random:fork()
  local self = { run = run, random = random, kinds = {}, fates = {}, weights = {}, asked = {}, struck = {} }
  self.conditions, self.spans, self.told_to_stop, self.longest_stride = {}, {}, {}, math.huge
  self.stalls = {}
  local pool = {}
  for _, kind in ipairs(allowed) do
    if not conditions[kind] then
      table.move({ kind, kind, kind }, 1, FAVOURED[kind] and 3 or 1, #pool + 1, pool)
    elseif random:chance(conditions[kind].chance) then
      self.conditions[#self.conditions + 1], self.struck[kind] = conditions[kind], 1
    end
  end
  for index = 1, pool[1] and random:between(1, 5) or 0 do
    self.kinds[index] = random:pick(pool)
  end
  self.open, self.items, self.left = 0, 0, pool[1] and random:between(1, MOST_FAULTS) or 0
  self.lag, self.gap = random:pick { 0, 0.05, 0.3 }, random:pick { 4, 15, 40 }
  self.countdown, self.busy_at, self.purges = random:fraction() * 60, 0, 0
  return setmetatable(self, Faults)
end

---@return boolean often Whether this seed has a kind that only a worker's review of the broker can meet.
function Faults:needs_reviews()
  return list.filter(self.kinds, function(kind)
    return REVIEWED[kind]
  end)[1] ~= nil
end

---@package
function Faults:apply_conditions()
  for _, condition in ipairs(self.conditions) do
    condition.apply(self)
  end
end

---@param jobs integer How many the workload has scheduled.
function Faults:begin(jobs)
  local stretch = math.max(1, jobs / FEW_JOBS)
  self.countdown, self.gap = self.countdown * stretch, self.gap * stretch
  self:apply_conditions()
end

---@type table<string, string>
local script_names = setmetatable({}, {
  __index = function(names, sha)
    for name, script in pairs(scripts) do
      names[script.sha] = name
    end
    return rawget(names, sha)
  end,
})

---@package
---@param link moonpost.testing.Link
---@param item table
---@param to_server boolean
---@return string? subject What it is about, unless it is only part of a handshake or a poll.
function Faults:subject(link, item, to_server)
  if link.protocol == "amqp" then
    return BUSY[item[1]] and item[1]
  elseif to_server then
    local script = item[1] == "EVALSHA" and script_names[item[2]]
    local poll = POLLS[script] or (script == "waits_change" and item[5] == "probe")
    self.asked[link] = not poll and script or nil
  end
  return self.asked[link]
end

---@package
---@param link moonpost.testing.Link
---@return number? delay
function Faults:strike(link)
  for _, member in ipairs(self.run.fleet.members) do
    if member.machine == link.machine and member.machine.alive then
      local kind = self.random:pick(self.kinds)
      self.left, self.countdown = self.left - 1, self.random:fraction() * self.gap
      self.struck[kind] = (self.struck[kind] or 0) + 1
      self.spans[#self.spans + 1] = { from = self.run.world.now, to = self.run.world.now }
      self:apply_conditions()
      local delay = strikes[kind](self, member, link)
      self.stalls[#self.stalls + 1] = STALLING[kind] and self.spans[#self.spans] or nil
      return delay
    end
  end
end

---@param link moonpost.testing.Link
---@param item table
---@param to_server boolean
---@return number? delay
function Faults:transit(link, item, to_server)
  local run, random, subject = self.run, self.random, self:subject(link, item, to_server)
  self.items = self.items + 1
  if subject then
    self.weights[subject] = self.weights[subject] or random:pick(WEIGHTS)
    self:attend(0)
    if to_server and subject == "failure_store" then
      run:notice_failure()
    elseif to_server and subject == "failure_replay" and self.discards then
      self:last(LONGEST_LAG * random:fraction() ^ 6, function()
        run:discard()
      end)
    end
  end
  if run.trace.lines then
    run.trace:item(link, item, to_server and subject or nil)
  end
  self.countdown = self.countdown - (self.weights[subject] or IDLE_WEIGHT)
  if self.countdown <= 0 and self.left > 0 then
    return self:strike(link)
  end
  return subject and random:chance(self.lag) and LONGEST_LAG * random:fraction() ^ 3 or nil
end

---@package
---@return boolean cut_off Whether a worker may have gone unheard for so long that the others take it for dead.
function Faults:has_cut_off()
  local struck = self.struck
  return (struck.pause or struck.silence or struck.outage or struck.block or struck.clock or struck.cut) ~= nil
end

local WORDS = { nack = "nacks", ["nack-kept"] = "keeps but nacks", ["return"] = "returns", duplicate = "duplicates" }

---@param message moonpost.testing.Message
---@return string? fate
function Faults:fate(message)
  local fate = table.remove(self.fates, 1)
  -- Only check delivery promises to survive a purge.
  if not fate and self.purges > 0 and message.exchange ~= "" and self.run:is_checked(message) then
    fate, self.purges = "purge", self.purges - 1
  end
  if fate then
    self.spans[#self.spans + 1] = { from = self.run.world.now, to = self.run.world.now }
    self:say("rabbitmq %s a publish to %s", WORDS[fate] or "confirms and then purges", message.routing_key)
  elseif self.deployed and not self:has_cut_off() then
    self.run:check_bindings(message)
  end
  return fate
end

return Faults
