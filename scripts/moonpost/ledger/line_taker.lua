-- Takes one owner's parked messages out of their lines as they may run, and settles them. While a message is in hand
-- it has one of its key's slots, under a lease that is renewed here; if this process dies, it returns to its line's head.

local Condition = require "moonpost.async.condition"
local duration = require "moonpost.duration"
local text = require "moonpost.text"

local milliseconds = duration.milliseconds

-- Redis's Lua can spread about 8,000 values into one call, and a script must stay short.
local MOST, MOST_BYTES = 500, 4 * 1024 * 1024
-- Another process may add to the lines, so a partition that had nothing is asked again, less and less often.
local FIRST_PAUSE_SECONDS, LAST_PAUSE_SECONDS = 0.004, 1

---@class moonpost.Taken
---@field token string
---@field name string
---@field key string
---@field round integer
---@field record? string Absent if it holds its key, and is only to be looked at.
---@field partition integer
---@field counted_at? integer The time under which its key's rate limit has counted it, until it starts.

---@class moonpost.LineRules
---@field lease number
---@field concurrency integer For one key.
---@field rate? { limit: integer, per: number }

---@class moonpost.LineTakerHooks
---@field room fun(in_hand: integer): integer How many more are wanted.
---@field rules fun(): moonpost.LineRules
---@field watching fun(): boolean Whether to look for what other processes have added.
---@field on_taken fun(taken: moonpost.Taken[]) Must not wait.
---@field on_size? fun() After `Lines:size` may have changed.

---@class moonpost.LinePartition
---@field actions any[] Those that are still to be sent.
---@field look_at number When it is known to have more.
---@field poll_at number
---@field pause number

---@class moonpost.LineTaker
---@field package lines moonpost.Lines
---@field package loop moonpost.Loop
---@field package owner string
---@field package holder string
---@field package hooks moonpost.LineTakerHooks
---@field package in_hand table<string, moonpost.Taken>
---@field package count integer
---@field package partitions moonpost.LinePartition[] From 0.
---@field package changed moonpost.Condition
---@field package renewal? moonpost.Timer
---@field package woken boolean
---@field package working? boolean
---@field package closed? boolean
local LineTaker = {}
LineTaker.__index = LineTaker

---@param partition? integer One that has news. Without it, only the room or the rules have changed.
function LineTaker:wake(partition)
  if partition then
    self.partitions[partition].look_at = 0
  end
  self.woken = true
  self.changed:notify()
end

---Does not wait.
---@param action string See redis/lines_take.lua.
---@param taken { token: string, round: integer, partition: integer }
---@param seconds number
---@param record? string
function LineTaker:act(action, taken, seconds, record)
  local actions = self.partitions[taken.partition].actions
  actions[#actions + 1] = { action, taken.token, taken.round, milliseconds(seconds), record or "" }
  self:wake()
end

---Does not wait, and does nothing to one that is settled already.
---@param taken moonpost.Taken
---@param action "finish"|"sleep"|"yield"|"hold" See redis/lines_take.lua.
---@param seconds? number
---@param record? string In place of the one that it had.
function LineTaker:settle(taken, action, seconds, record)
  if self.in_hand[taken.token] == taken then
    self.in_hand[taken.token], self.count = nil, self.count - 1
    self:act(action, taken, seconds or 0, record)
  end
end

---Has its key's rate limit count a message as starting now. Waits.
---@param taken moonpost.Taken
---@param rate { limit: integer, per: number }
---@return number? seconds For which the limit does not allow that.
function LineTaker:restart(taken, rate)
  local ledger, window, counted_at = self.lines.ledger, milliseconds(rate.per), taken.counted_at or 0
  local wait = ledger:call("lines_restart", taken.partition, self.owner, taken.key, rate.limit, window, counted_at)
  return wait > 0 and wait / 1000 or nil
end

---@package
function LineTaker:renew()
  self.renewal = nil
  for _, token in ipairs(self.lines.ledger.redis.link.trouble and {} or text.keys(self.in_hand)) do
    self:act("renew", self.in_hand[token], self.hooks.rules().lease)
  end
  self:keep_renewing()
end

---@package
function LineTaker:keep_renewing()
  if not self.renewal and self.count > 0 then
    local loop = self.loop
    local start = self.lines.ledger.redis.link.trouble and loop.poll or loop.after
    self.renewal = start(loop, math.min(self.hooks.rules().lease / 3, 5), self.renew, self)
  end
end

---@package
---@param partition integer
---@param wanted integer
function LineTaker:exchange(partition, wanted)
  local ledger, state, rules = self.lines.ledger, self.partitions[partition], self.hooks.rules()
  local rate, actions = rules.rate or { limit = 0, per = 0 }, state.actions
  local command =
    ledger:command("lines_take", partition, self.owner, self.holder, wanted, MOST_BYTES, milliseconds(rules.lease))
  table.move({ rules.concurrency, rate.limit, milliseconds(rate.per) }, 1, 3, #command + 1, command)
  for index = 1, math.min(#actions, MOST) do
    table.move(actions[index], 1, 5, #command + 1, command)
  end
  state.actions, state.look_at = table.move(actions, MOST + 1, #actions, 1, {}), math.huge
  self.woken = self.woken or state.actions[1] ~= nil
  local reply, taken = ledger:send(command), {}
  for at = 5, #reply, 3 do
    local token, record = reply[at], reply[at + 2]
    if not self.in_hand[token] then -- If it is, its lease had run out and is now ours again.
      local one = { token = token, name = token:sub(1, 14), key = token:sub(15), round = reply[at + 1] }
      one.record, one.partition, one.counted_at = record ~= "" and record or nil, partition, reply[4]
      self.in_hand[token], self.count, taken[#taken + 1] = one, self.count + 1, one
    end
  end
  local now = self.loop.now()
  state.pause = (taken[1] or actions[1]) and FIRST_PAUSE_SECONDS or math.min(2 * state.pause, LAST_PAUSE_SECONDS)
  state.poll_at = now + state.pause
  if reply[1] >= 0 then
    -- Redis counts whole milliseconds, so a look within the same one would find nothing yet.
    state.look_at = math.min(state.look_at, reply[1] > 0 and now + (reply[1] + 1) / 1000 or 0)
  end
  self.lines:note_size(self.owner, partition, reply[2], reply[3])
  self:keep_renewing()
  if self.hooks.on_size then
    self.hooks.on_size()
  end
  if taken[1] then
    self.hooks.on_taken(taken)
  end
end

---@package
---@param first integer The partition to begin with, so that each has its turn at the room.
---@return number look_at
---@return number poll_at
function LineTaker:round(first)
  local hooks, count, look_at, poll_at = self.hooks, self.lines.ledger.partitions, math.huge, math.huge
  for step = 0, count - 1 do
    local partition, now = (first + step) % count, self.loop.now()
    local state = self.partitions[partition]
    -- Nothing is taken past an action that is still to be sent, which could be meant for the same message.
    local wanted = state.actions[MOST + 1] and 0 or math.max(0, math.min(hooks.room(self.count), MOST))
    if state.actions[1] or (wanted > 0 and state.look_at <= now) or (state.poll_at <= now and hooks.watching()) then
      self:exchange(partition, wanted)
    end
    look_at, poll_at = math.min(look_at, state.look_at), math.min(poll_at, state.poll_at)
  end
  return hooks.room(self.count) > 0 and look_at or math.huge, hooks.watching() and poll_at or math.huge
end

---@package
function LineTaker:run()
  local loop, first = self.loop, 0
  while self.woken or not self.closed do
    self.woken, first = false, first + 1
    self.working = true
    local look_at, poll_at = self:round(first)
    self.working = look_at <= loop.now()
    if not (self.woken or self.working or self.closed) then
      local alarm = look_at < math.huge and loop:after(look_at - loop.now(), self.wake_up, self)
      self.changed:wait(poll_at < math.huge and math.max(0, poll_at - loop.now()) or nil, true)
      if alarm then
        alarm:cancel()
      end
    end
  end
end

---@package
function LineTaker:wake_up()
  self:wake()
end

---@param lines moonpost.Lines
---@param owner string
---@param hooks moonpost.LineTakerHooks
---@return moonpost.LineTaker
function LineTaker.start(lines, owner, hooks)
  local ledger, partitions = lines.ledger, {}
  for partition = 0, ledger.partitions - 1 do
    partitions[partition] = { actions = {}, look_at = math.huge, poll_at = 0, pause = LAST_PAUSE_SECONDS }
  end
  local self = setmetatable({ lines = lines, loop = ledger.loop, owner = owner, hooks = hooks }, LineTaker)
  self.holder, self.partitions, self.changed = ledger.ids:token(), partitions, Condition.new()
  self.in_hand, self.count, self.woken, lines.takers[owner] = {}, 0, true, self
  ledger.loop:spawn(self.run, self)
  return self
end

---@return boolean idle Nothing is in hand, and the ledger has heard of all that was settled.
function LineTaker:idle()
  return self.count == 0 and not (self.woken or self.working)
end

function LineTaker:close()
  self.closed = true
  self.lines.takers[self.owner] = self.lines.takers[self.owner] ~= self and self.lines.takers[self.owner] or nil
  self.changed:notify()
end

return LineTaker
