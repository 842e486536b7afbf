-- The outbox: messages that are accepted, and not yet confirmed by the broker.

local Bundle = require "moonpost.ledger.bundle"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local native = require "moonpost.native"
local text = require "moonpost.text"
local wire = require "moonpost.message.wire"

local PUT_BYTES, CLAIM_BYTES, LIST_BYTES = 512 * 1024, 4 * 1024 * 1024, 512 * 1024

---@class moonpost.Outbox
---@field limit integer
---@field in_flight table<string, true> Tokens that this process is publishing or deleting; its scanner skips them.
---@field forgetting integer
---@field package ledger moonpost.Ledger
---@field package puts table<integer, moonpost.Batch>
---@field package parks table<integer, moonpost.Batch>
---@field package forgets table<integer, moonpost.Batch>
---@field package replaces table<integer, moonpost.Batch>
local Outbox = {}
Outbox.__index = Outbox

---How long a record is left to the process that is publishing it, before any scanner may take it.
Outbox.GRACE_MILLISECONDS = 5000
local GRACE = tostring(Outbox.GRACE_MILLISECONDS)

---Appends token, record and due time to a command.
---@param command table
---@param envelope moonpost.Envelope
function Outbox.append(command, envelope)
  local last = #command
  command[last + 1], command[last + 2], command[last + 3] = envelope.token, wire.record(envelope), envelope.due or GRACE
end

---@alias moonpost.Put { deadline: number, [any]: any }

---Whether sends can share a record: they are due together, and none is a delayed one, which has its token already.
---@param entries moonpost.Envelope[]
---@return boolean
local function alike(entries)
  local due = entries[1].due
  for index = 1, #entries do
    if entries[index].token or entries[index].due ~= due then
      return false
    end
  end
  return #entries > 1
end

---@param entries moonpost.Envelope[]|moonpost.Put[]
---@return number deadline The first of theirs.
local function deadline_of(entries)
  local first = math.huge
  for index = 1, #entries do
    local deadline = entries[index].deadline
    first = deadline < first and deadline or first
  end
  return first
end

---@package
---@param entries moonpost.Envelope[]
---@param partition integer
---@param limit integer
---@return integer? accepted From the first on.
---@return moonpost.Error?
function Outbox:write(entries, partition, limit)
  local ledger, deadline = self.ledger, deadline_of(entries)
  if alike(entries) then
    local bundle, record = Bundle.new(ledger, entries, function(entry)
      self.forgets[partition]:add(entry)
    end)
    local command = ledger:command("outbox_bundle", partition, limit, bundle.token, record, entries[1].due or GRACE)
    local accepted, err = ledger:send(command, deadline)
    if accepted == 1 then
      return #entries
    end
    bundle:break_up()
    if err then
      return nil, err
    end
  end
  local command = ledger:command("outbox_put", partition, limit)
  for _, entry in ipairs(entries) do
    entry.token = entry.token or ledger.ids:token()
    Outbox.append(command, entry)
  end
  return ledger:send(command, deadline)
end

---@package
---@param entries moonpost.Envelope[]|moonpost.Put[]
---@param partition integer
---@param on_put fun(envelope: any, err: moonpost.Error?)
function Outbox:put_batch(entries, partition, on_put)
  local ledger = self.ledger
  while entries[1] do
    local accepted, err = self:write(entries, partition, -(-self.limit // ledger.partitions))
    local patient = {}
    for index = 1, #entries do
      local entry = entries[index]
      if accepted and index <= accepted then
        on_put(entry)
      elseif accepted then
        local message =
          "the outbox is full: it holds %d records (limits.outbox); is a scanner running, and RabbitMQ up?"
        on_put(entry, errors.new("limit", message:format(self.limit)))
      elseif err and err.code == "unavailable" and entry.task and entry.deadline > ledger.loop.now() then
        patient[#patient + 1], entry.uncertain = entry, entry.uncertain or err.uncertain
      elseif err then
        on_put(entry, errors.new(err.code, err.message, { uncertain = entry.uncertain or err.uncertain }))
      end
    end
    entries = patient
  end
end

---@package
---@param entries (string|moonpost.Bundle)[]
---@param partition integer
function Outbox:forget_batch(entries, partition)
  local command, tokens, in_flight = self.ledger:command("outbox_forget", partition), {}, self.in_flight
  for index, entry in ipairs(entries) do
    if type(entry) == "string" then
      command[4 + index], tokens[#tokens + 1] = entry, entry
    else
      command[4 + index] = entry.token
      table.move(entry.confirmed, 1, #entry.confirmed, #tokens + 1, tokens)
    end
  end
  self.ledger:send(command)
  for index = 1, #tokens do
    in_flight[tokens[index]] = nil
  end
  self.forgetting = self.forgetting - #tokens
end

---@param ledger moonpost.Ledger
---@param limit integer
---@param before_put fun(envelopes: moonpost.Envelope[]) May wait, and change the due times, before a batch is written.
---@param on_put fun(envelope: any, err: moonpost.Error?) Hears how each `put` ended.
---@return moonpost.Outbox
function Outbox.new(ledger, limit, before_put, on_put)
  local self = setmetatable({ ledger = ledger, limit = limit, in_flight = {}, forgetting = 0 }, Outbox)
  self.puts = ledger:batches(function(entries, partition)
    before_put(entries)
    self:put_batch(entries, partition, on_put)
  end, PUT_BYTES)
  self.parks = ledger:script_batches("outbox_put", function()
    return 0
  end)
  self.replaces = ledger:script_batches "outbox_replace"
  self.forgets = ledger:batches(function(entries, partition)
    self:forget_batch(entries, partition)
  end)
  return self
end

---Gives an envelope its token, and its partition unless it has one. A delayed send's token starts with its
---identity, so that `cancel` finds it.
---@param envelope moonpost.Envelope
---@param delayed? boolean
function Outbox:address(envelope, delayed)
  local ledger = self.ledger
  local identity = (delayed or ledger.partitions > 1) and wire.identity(envelope.route or "", envelope.id or "") or ""
  envelope.token = delayed and identity .. ledger.ids:token() or ledger.ids:token()
  envelope.partition = envelope.partition or ledger:partition(identity)
end

---Records a new send by its `deadline`. Does not wait.
---@param envelope moonpost.Envelope
function Outbox:put(envelope)
  local ledger = self.ledger
  if envelope.due then
    self:address(envelope, true)
  else
    envelope.partition = ledger.partitions > 1 and ledger:partition(wire.identity(envelope.route, envelope.id)) or 0
  end
  self.puts[envelope.partition]:add(envelope, #envelope.body + #envelope.properties)
end

---@param batch moonpost.Batch
---@param envelope moonpost.Envelope
local function write(batch, envelope)
  local entry = {}
  Outbox.append(entry, envelope)
  batch:call(entry, #envelope.body)
end

---Records one of our own hops, whatever the limit, and waits until that is done.
---@param envelope moonpost.Envelope
function Outbox:park(envelope)
  self:address(envelope)
  write(self.parks[envelope.partition], envelope)
end

---Rewrites a record that is still there, and waits until that is done.
---@param envelope moonpost.Envelope
function Outbox:replace(envelope)
  write(self.replaces[envelope.partition], envelope)
end

---Deletes a confirmed record. Does not wait.
---@param envelope moonpost.Envelope
function Outbox:forget(envelope)
  local bundle = envelope.bundle
  self.forgetting = self.forgetting + 1
  if bundle then
    envelope.bundle = nil
    bundle:confirm(envelope.token)
  else
    self.forgets[envelope.partition]:add(envelope.token)
  end
end

---@param partition integer
---@param most integer
---@return string[] claimed Token, record, token, record...
---@return number? next_due Seconds until the next record is due.
function Outbox:claim(partition, most)
  local reply = self.ledger:call("outbox_claim", partition, most, CLAIM_BYTES, GRACE)
  local wait = table.remove(reply, 1)
  return reply, wait >= 0 and wait / 1000 or nil
end

---@param route string
---@param id string
---@param deadline number
---@return integer? count
---@return moonpost.Error?
function Outbox:cancel(route, id, deadline)
  local ledger, identity, total = self.ledger, wire.identity(route, id), 0
  -- A staged send is recorded in its consumer's partition, so each one is asked.
  for partition = 0, ledger.partitions - 1 do
    repeat
      local command = ledger:command("outbox_cancel", partition, native.hex(ledger.ids:token()), identity)
      local count, err = ledger:send(command, deadline)
      if not count then
        return nil, err
      end
      total = total + count
    until count < 1000
  end
  return total
end

---A place in the order of due times, as a text that sorts the same way.
---@param due string
---@param token string
---@return string
local function place(due, token)
  return ("%015d-%s"):format(tonumber(due), native.hex(token))
end

---One page of the delayed sends, soonest first. It reads a bounded stretch, so a page may be short and not the last.
---@param cursor string? From the page before.
---@param most integer
---@param deadline number
---@return moonpost.Envelope[] sends With `due` in Unix milliseconds.
---@return string? cursor
function Outbox:delayed(cursor, most, deadline)
  local due, digits = (cursor or place("0", "")):match("^(" .. ("%d"):rep(15) .. ")%-(%x*)$")
  if not due then
    errors.raise("invalid", "the cursor is not one that a page of delayed sends gave")
  end
  local ledger, records, reached = self.ledger, {}, nil
  for partition = 0, ledger.partitions - 1 do
    local command = ledger:command("outbox_delayed", partition, due, text.unhex(digits), most, LIST_BYTES)
    local reply = errors.check(ledger:send(command, deadline))
    for at = 3, #reply, 3 do
      records[place(reply[at], reply[at + 1])] = reply[at + 2]
    end
    local stop = reply[1] ~= "" and place(reply[1], reply[2])
    reached = stop and stop < (reached or "~") and stop or reached
  end
  local sends = {}
  for index, key in ipairs(text.keys(records)) do
    local envelope = key <= (reached or key) and wire.open_record(records[key])
    if envelope then
      envelope.due, sends[#sends + 1] = tonumber(key:sub(1, 15)), envelope
    end
    reached = index == most and key < (reached or "~") and key or reached
  end
  return sends, reached
end

---@class moonpost.WaitingRecord
---@field envelope moonpost.Envelope Without its body.
---@field due_at number Unix seconds.
---@field delayed boolean

---Looks through the outbox, which has no index of ids, a stretch at a time.
---@param id string
---@param seconds number How long to look.
---@param deadline number
---@return moonpost.WaitingRecord[] found
---@return boolean complete
function Outbox:search(id, seconds, deadline)
  local ledger, found, seen = self.ledger, {}, {}
  local give_up = ledger.loop.now() + seconds
  for partition = 0, ledger.partitions - 1 do
    local cursor = "0"
    repeat
      local reply = errors.check(ledger:send(ledger:command("outbox_search", partition, cursor, id), deadline))
      for at = 2, #reply, 4 do
        local envelope = not seen[reply[at]] and wire.open_record(reply[at + 1])
        if envelope and envelope.id == id then
          found[#found + 1] = { envelope = envelope, due_at = reply[at + 2] / 1000, delayed = reply[at + 3] == 1 }
        end
        seen[reply[at]] = true
      end
      cursor = reply[1]
      if cursor ~= "0" and ledger.loop.now() > give_up then
        return found, false
      end
    until cursor == "0"
  end
  return found, true
end

---Frees the done marks and `success` records whose time is over.
---@param partition integer
---@param keep number Seconds to keep `success` records.
---@return boolean more
function Outbox:sweep(partition, keep)
  return self.ledger:call("sweep", partition, duration.milliseconds(keep)) == 1
end

return Outbox
