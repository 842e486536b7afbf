-- Lines: messages that are parked in the ledger, one line for each key. Their owner is a consumer, or SENDS.
--
-- A key's line lies in the partition of that key. A message's token is 14 bytes that name it, and then its key. Under
-- `lines:<owner>:` are
--
--   records, rounds   each message, and its round if that is above 0
--   line:<key>        the tokens that wait, in order
--   turns             the keys that can give a message, by the time from which they can
--   due               the tokens that are out of their line, by the time at which they return to its head
--   slots, busy       who has each token that takes up one of its key's slots, and how many each key has
--   held              for each key that a failure holds, that failure's token
--   lengths           each key by the number of its messages
--   starts:<key>      its last starts, for a rate limit
--
-- ledger/line_taker.lua takes messages out, and settles them.

local Pool = require "moonpost.async.pool"
local digest = require("moonpost.native").digest
local errors = require "moonpost.errors"
local text = require "moonpost.text"

local ADD_BYTES = 1024 * 1024

---@class moonpost.Parking
---@field name string 14 bytes. A message of this name that is in the line already is not added again.
---@field key string Empty for a message that has none.
---@field round integer
---@field record string
---@field status? "added"|"full"|"known"|"holding" See redis/lines_add.lua.

---@class moonpost.Lines
---@field ledger moonpost.Ledger
---@field owners table<string, true> Those that have ever had lines, as far as this process has heard.
---@field takers table<string, moonpost.LineTaker> This process's.
---@field private sizes table<string, table<integer, integer[]>> The count and bytes of each partition, as last seen.
local Lines = {}
Lines.__index = Lines

---The owner of sends that have a key.
Lines.SENDS = "@sends"
Lines.ADD_BYTES = ADD_BYTES

---@param ledger moonpost.Ledger
---@return moonpost.Lines
function Lines.new(ledger)
  return setmetatable({ ledger = ledger, owners = {}, takers = {}, sizes = {} }, Lines)
end

---@param id string
---@return string prefix How the name of a send with this id begins, so that `trace` can find it.
function Lines.send_prefix(id)
  return digest(id):sub(1, 6)
end

---@param key string
---@return integer partition
function Lines:partition(key)
  return self.ledger.partitions == 1 and 0 or self.ledger:partition(digest(key))
end

---@param owner string
---@param partition integer
---@param count integer
---@param bytes integer
function Lines:note_size(owner, partition, count, bytes)
  self.sizes[owner] = self.sizes[owner] or {}
  self.sizes[owner][partition] = { count, bytes }
end

---@param owner string
---@return integer count As this process last saw it.
---@return integer bytes
function Lines:size(owner)
  local count, bytes = 0, 0
  for _, size in pairs(self.sizes[owner] or {}) do
    count, bytes = count + size[1], bytes + size[2]
  end
  return count, bytes
end

---@param owner string
---@param deadline number
---@return integer count As Redis has it now.
function Lines:count(owner, deadline)
  local ledger, count = self.ledger, 0
  for partition = 0, self.owners[owner] and ledger.partitions - 1 or -1 do
    local records = ("%slines:%s:records"):format(ledger:prefix(partition), owner)
    count = count + errors.check(ledger:send({ "HLEN", records }, deadline))
  end
  return count
end

---@param owner string
---@param key string
---@param name string
---@param deadline number
---@return integer length Of its key's line while this message is in it, and else 0.
function Lines:length_with(owner, key, name, deadline)
  local ledger = self.ledger
  local base = ("%slines:%s:"):format(ledger:prefix(self:partition(key)), owner)
  local parked = errors.check(ledger:send({ "HEXISTS", base .. "records", name .. key }, deadline)) == 1
  return parked and math.tointeger(tonumber(ledger:send({ "ZSCORE", base .. "lengths", key }, deadline) or 1)) or 0
end

---Takes up the list of owners that a worker's heartbeat has brought.
---@param owners string[]
function Lines:hear(owners)
  self.owners = {}
  for _, owner in ipairs(owners) do
    self.owners[owner] = true
  end
end

---@param owner string
---@param partition integer
function Lines:wake(owner, partition)
  if self.takers[owner] then
    self.takers[owner]:wake(partition)
  end
end

---Parks messages in their order, and gives each its status. One call at a time for an owner keeps that order.
---@param owner string
---@param parkings moonpost.Parking[]
---@param limit? integer For new sends: the most that may be parked.
---@param deadline? number
---@return moonpost.Error? err For those that are left without a status.
function Lines:add(owner, parkings, limit, deadline)
  local ledger, groups, err = self.ledger, {}, nil
  if not self.owners[owner] then
    -- Workers look only at the lines of these owners, also once the app no longer has keys.
    err = select(2, ledger:send({ "SADD", ledger:prefix(0) .. "lines", owner }, deadline))
    if err then
      return errors.new(err.code, err.message)
    end
    self.owners[owner] = true
  end
  for _, parking in ipairs(parkings) do
    local partition = self:partition(parking.key)
    groups[partition] = groups[partition] or {}
    table.insert(groups[partition], parking)
  end
  local pool = Pool.new(ledger.loop, ledger.partitions)
  for _, partition in ipairs(text.keys(groups)) do
    pool:add(function()
      local command = ledger:command("lines_add", partition, owner, -(-(limit or 0) // ledger.partitions))
      for _, parking in ipairs(groups[partition]) do
        local last = #command
        command[last + 1], command[last + 2] = parking.name .. parking.key, parking.round
        command[last + 3] = parking.record
      end
      local reply, failure = ledger:send(command, deadline)
      err = err or failure
      if reply then
        for index, parking in ipairs(groups[partition]) do
          parking.status = reply[2 + index]
        end
        self:note_size(owner, partition, reply[1], reply[2])
        self:wake(owner, partition)
      end
    end)
  end
  pool:finish()
  return err
end

---Lets a key go on that a failure holds. The failure's record stays, and a replay of it joins the end of the line.
---@param owner string
---@param key string
---@param name? string Only if it is this message that holds it.
---@param deadline number
---@return boolean released False if nothing held it.
function Lines:release(owner, key, name, deadline)
  local ledger, partition = self.ledger, self:partition(key)
  local base = ("%slines:%s:"):format(ledger:prefix(partition), owner)
  -- The round is read first, so a replay that comes in between is left alone.
  local token = errors.check(ledger:send({ "HGET", base .. "held", key }, deadline))
  local round = token and errors.check(ledger:send({ "HGET", base .. "rounds", token }, deadline))
  if not token or token ~= (name and name .. key or token) then
    return false
  elseif errors.check(ledger:send({ "HGET", base .. "held", key }, deadline)) ~= token then
    return false
  end
  local command =
    ledger:command("lines_take", partition, owner, "", 0, 0, 0, 0, 0, 0, "finish", token, round or 0, 0, "")
  errors.check(ledger:send(command, deadline))
  self:wake(owner, partition)
  return true
end

return Lines
