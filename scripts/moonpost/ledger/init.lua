-- The ledger's way into Redis: partitions, key prefixes, script calls and batches of them.
--
-- Every script may be sent again after a lost reply. The modules beside this one own the keys and transitions.

local Batch = require "moonpost.async.batch"
local errors = require "moonpost.errors"
local scripts = require "moonpost.ledger.scripts"
local task = require "moonpost.async.task"

local FORMAT = "1"

-- How seldom a command that is too large is uploaded again, in case Redis has been given more room.
local TOO_LARGE_SECONDS = 30

-- Redis and a worker take turns on a message many times. Both stay busy if a call is short, and leaves without delay.
local SCRIPT_ENTRIES, URGENT_WORDS = 200, 200

-- Scripts whose outcome a `send` or an ack rests on. They wait for replicas where the URL asks for that.
local DURABLE = {
  outbox_put = true,
  outbox_park = true,
  outbox_bundle = true,
  outbox_cancel = true,
  outbox_debounce = true,
  outbox_ticket = true,
  lines_add = true,
  lines_take = true,
  claim = true,
  commit = true,
  fail = true,
  step = true,
  awaited = true,
  waits_change = true,
  waits_items = true,
  waits_outcomes = true,
  failure_store = true,
  failure_replay = true,
  receipts_add = true,
  tick = true,
}

---@class moonpost.Ledger
---@field loop moonpost.Loop
---@field ids moonpost.Ids
---@field redis moonpost.Redis
---@field partitions integer
---@field refusal? moonpost.Error Why this process may not use what is stored.
---@field private log moonpost.Log
---@field private name string
---@field private prefixes table<integer, string>
---@field private opened? true
local Ledger = {}
Ledger.__index = Ledger

---@param redis moonpost.Redis
---@param app { name: string, partitions: integer }
---@param loop moonpost.Loop
---@param log moonpost.Log
---@param ids moonpost.Ids
---@return moonpost.Ledger
function Ledger.new(redis, app, loop, log, ids)
  return setmetatable({
    loop = loop,
    log = log,
    ids = ids,
    redis = redis,
    name = app.name,
    prefixes = {},
    partitions = app.partitions,
  }, Ledger)
end

---@param partition integer
---@return string
function Ledger:prefix(partition)
  local prefixes = self.prefixes
  prefixes[partition] = prefixes[partition] or ("{%s:%d}:"):format(self.name, partition)
  return prefixes[partition]
end

---@param digest string A digest, or a key that ends in one.
---@return integer partition
function Ledger:partition(digest)
  return self.partitions == 1 and 0 or string.unpack(">I3", digest, -3) % self.partitions
end

---The start of a script's call, to which the caller appends ARGV from index 5 on.
---@param script string
---@param partition integer
---@param ... string|number
---@return table command
function Ledger:command(script, partition, ...)
  return { script = script, "EVALSHA", scripts[script].sha, "1", self:prefix(partition), ... }
end

---@private
---@param stored string[]
---@return string? mismatch
function Ledger:compare(stored)
  if stored[1] ~= FORMAT then
    local message = 'Redis holds data of app "%s" in format %s, and this Moonpost reads format %s (upgrade it)'
    return message:format(self.name, stored[1], FORMAT)
  elseif tonumber(stored[2]) ~= self.partitions then
    local message = 'Redis holds data of app "%s" in %s partitions, but app.lua says %d (set `partitions = %s`)'
    return message:format(self.name, stored[2], self.partitions, stored[2])
  end
end

---Checks that what is stored has the format and the partition count that this process works with.
---@param deadline? number
---@param once? boolean Make one try only.
---@return true?
---@return moonpost.Error?
function Ledger:open(deadline, once)
  if self.opened then
    return true
  end
  local command = self:command("open", 0, FORMAT, self.partitions)
  local request = { command = command, key = command[4], source = scripts.open.source }
  request.repeatable, request.deadline, request.once = true, deadline, once
  local stored, err = self.redis:call(request)
  if err and err.code ~= "redis" then
    return nil, err
  end
  local refusal = err and "Redis refused Moonpost's scripts: " .. err.message or self:compare(stored)
  self.opened, self.refusal = not refusal or nil, refusal and errors.new("refused", refusal)
  return self.opened, self.refusal
end

---Skips that check, for a process that does not know the partition count and only talks to workers.
function Ledger:keep_to_control()
  self.opened = true
end

---@private
---@param command table
---@param deadline? number
---@param optional? boolean
---@return any reply
---@return moonpost.Error?
function Ledger:persist(command, deadline, optional)
  local script = command.script
  local request = {
    command = command,
    key = command[script and 4 or 2],
    source = script and scripts[script].source,
    durable = DURABLE[script],
    repeatable = true,
    deadline = deadline,
  }
  if command[URGENT_WORDS] then
    self.loop:end_turn()
  end
  local told = false
  while true do
    local reply, err = self:open(deadline)
    if reply then
      reply, err = self.redis:call(request)
    end
    if not err or deadline or (optional and err.code == "too_large") then
      return reply, err
    elseif not told then
      told = true
      self.log:error("the ledger cannot go on, and keeps trying: " .. err.message, { call = script or command[1] })
    end
    if err.code == "too_large" then
      task.sleep(TOO_LARGE_SECONDS)
    else
      task.wait({}, 1, true)
    end
  end
end

---Sends a command from `command`, or a plain one whose second word is its key.
---@param command table
---@param deadline? number Without one it returns only with a reply: an outage just makes it wait.
---@return any reply
---@return moonpost.Error?
function Ledger:send(command, deadline)
  return self:persist(command, deadline)
end

---Like `send` without a deadline, but gives up on a command that Redis cannot take for its size. That is no outage.
---@param command table
---@return any reply
---@return moonpost.Error? err Of code "too_large". Nothing has been written.
function Ledger:offer(command)
  return self:persist(command, nil, true)
end

---Runs a script, and waits out any outage.
---@param script string
---@param partition integer
---@param ... string|number
---@return any reply
function Ledger:call(script, partition, ...)
  return (self:send(self:command(script, partition, ...)))
end

---What a server says of itself. `INFO` works where `CONFIG` is denied.
---@param node moonpost.RedisNode
---@param deadline number
---@return table<string, string>?
---@return moonpost.Error?
function Ledger:info(node, deadline)
  local reply, err = self.redis:call { command = { "INFO" }, node = node, deadline = deadline, once = true }
  local info = reply and {}
  for name, value in (reply or ""):gmatch "([%w_]+):([^\r\n]*)" do
    info[name] = value
  end
  return info, err
end

---One batch for each partition.
---@param run fun(entries: any[], partition: integer)
---@param max_bytes? integer
---@param max_entries? integer
---@return table<integer, moonpost.Batch>
function Ledger:batches(run, max_bytes, max_entries)
  return setmetatable({}, {
    __index = function(batches, partition)
      batches[partition] = Batch.new(self.loop, function(entries)
        run(entries, partition)
      end, max_bytes, max_entries)
      return batches[partition]
    end,
  })
end

---Batches whose entries are lists of arguments. Each entry that waits is woken with its element of the reply.
---@param script string
---@param head? fun(): ... The arguments that come before the entries'.
---@return table<integer, moonpost.Batch>
function Ledger:script_batches(script, head)
  ---@param send fun(self: moonpost.Ledger, command: table): any, moonpost.Error?
  local function run(entries, partition, send)
    local command = head and self:command(script, partition, head()) or self:command(script, partition)
    for _, entry in ipairs(entries) do
      table.move(entry, 1, #entry, #command + 1, command)
    end
    local reply, too_large = send(self, command)
    for index, entry in ipairs(entries) do
      if too_large then
        -- Each waits for room by itself, so that the one at fault holds up neither these nor later ones.
        self.loop:spawn(function()
          run({ entry }, partition, self.send)
        end)
      else
        task.wake(entry, type(reply) == "table" and reply[index] or reply)
      end
    end
  end
  return self:batches(function(entries, partition)
    run(entries, partition, self.offer)
  end, nil, SCRIPT_ENTRIES)
end

return Ledger
