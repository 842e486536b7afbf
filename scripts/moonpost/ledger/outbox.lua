-- The outbox: messages that are accepted, and not yet confirmed by the broker.

local Bundle = require "moonpost.ledger.bundle"
local Envelope = require "moonpost.message.envelope"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local identity = require "moonpost.message.identity"
local native = require "moonpost.native"

local PUT_BYTES, CLAIM_BYTES = 512 * 1024, 4 * 1024 * 1024
-- A script takes a due time below this as milliseconds from now, and from here up as Unix milliseconds.
local ABSOLUTE = 1000000000000

---@class moonpost.OutboxHooks
---@field before_put fun(envelopes: moonpost.Envelope[]) May wait, and set delays, before a batch is written.
---@field on_put fun(envelopes: moonpost.Envelope[], err: moonpost.Error?) Hears how calls of `put` ended.

---@class moonpost.Outbox: moonpost.Home
---@field limit integer
---@field forgetting integer Confirmed messages whose records are still to be deleted.
---@field package in_flight table<string, true> The tokens of records that this process is publishing or deleting.
---@field package ledger moonpost.Ledger
---@field package hooks moonpost.OutboxHooks
---@field package puts table<integer, moonpost.Batch>
---@field package parks table<integer, moonpost.Batch>
---@field package retries table<integer, moonpost.Batch>
---@field package forgets table<integer, moonpost.Batch>
---@field package replaces table<integer, moonpost.Batch>
local Outbox = {}
Outbox.__index = Outbox

---How long a record is left to the process that is publishing it, before any scanner may take it.
Outbox.GRACE_SECONDS = 5
local GRACE = duration.milliseconds(Outbox.GRACE_SECONDS)

---@param envelope moonpost.Envelope
---@return integer due As the scripts take it.
local function due_of(envelope)
  if envelope.due_at then
    return math.max(ABSOLUTE, math.ceil(envelope.due_at * 1000))
  end
  return envelope.delay and duration.milliseconds(envelope.delay) or GRACE
end

---Appends token, record and due time to a command.
---@param command table
---@param envelope moonpost.Envelope
function Outbox.append(command, envelope)
  local last = #command
  command[last + 1], command[last + 2], command[last + 3] = envelope.token, Envelope.write(envelope), due_of(envelope)
end

---@param envelopes moonpost.Envelope[]
---@return number deadline The first of theirs.
---@return boolean alike They can share a record: they are due together, and none has a token of its own.
local function survey(envelopes)
  local first, delay, alike = math.huge, envelopes[1].delay, #envelopes > 1
  for index = 1, #envelopes do
    local envelope = envelopes[index]
    if envelope.deadline < first then
      first = envelope.deadline --[[@as number]]
    end
    if envelope.token or envelope.delay ~= delay then
      alike = false
    end
  end
  return first, alike
end

---@package
---@param envelopes moonpost.Envelope[]
---@param partition integer
---@return integer? accepted From the first on.
---@return moonpost.Error?
function Outbox:write(envelopes, partition)
  local ledger, deadline, alike = self.ledger, survey(envelopes)
  local limit = -(-self.limit // ledger.partitions)
  if alike then
    local bundle = Bundle.new(ledger, envelopes, self.in_flight, function(record)
      self.forgets[partition]:add(record)
    end)
    local record, due = Envelope.write_bundle(envelopes), due_of(envelopes[1])
    local accepted, err =
      ledger:send(ledger:command("outbox_bundle", partition, limit, bundle.token, record, due), deadline)
    if accepted == 1 then
      return #envelopes
    end
    bundle:break_up()
    if err then
      return nil, err
    end
  end
  local command = ledger:command("outbox_put", partition, limit)
  for _, envelope in ipairs(envelopes) do
    envelope.token = envelope.token or ledger.ids:token()
    Outbox.append(command, envelope)
  end
  return ledger:send(command, deadline)
end

---Writes a batch. Through an outage it goes on with those whose senders still wait.
---@package
---@param envelopes table[] Envelopes, on which their senders wait.
---@param partition integer
function Outbox:put_batch(envelopes, partition)
  local on_put, count = self.hooks.on_put, #envelopes
  local accepted, err = self:write(envelopes, partition)
  if accepted == count then
    return on_put(envelopes)
  elseif accepted and accepted > 0 then
    on_put(table.move(envelopes, 1, accepted, 1, {}))
  end
  local full = "the outbox is full: it holds %d records (limits.outbox); is a scanner running, and RabbitMQ up?"
  err = err or errors.new("limit", full:format(self.limit))
  local patient = {}
  for index = (accepted or 0) + 1, count do
    local envelope = envelopes[index]
    envelope.uncertain = envelope.uncertain or err.uncertain
    if err.code == "unavailable" and envelope.task and envelope.deadline > self.ledger.loop.now() then
      patient[#patient + 1] = envelope
    else
      on_put({ envelope }, errors.new(err.code, err.message, { uncertain = envelope.uncertain }))
    end
  end
  if patient[1] then
    return self:put_batch(patient, partition)
  end
end

---@package
---@param records { token: string, size: integer? }[] Envelopes and bundles.
---@param partition integer
function Outbox:forget_batch(records, partition)
  local command = self.ledger:command("outbox_forget", partition)
  for index, record in ipairs(records) do
    command[4 + index] = record.token
  end
  self.ledger:send(command)
  for _, record in ipairs(records) do
    self.in_flight[record.token], self.forgetting = nil, self.forgetting - (record.size or 1)
  end
end

---@param ledger moonpost.Ledger
---@param limit integer
---@param hooks moonpost.OutboxHooks
---@return moonpost.Outbox
function Outbox.new(ledger, limit, hooks)
  local self = setmetatable({ ledger = ledger, limit = limit, hooks = hooks, in_flight = {}, forgetting = 0 }, Outbox)
  self.puts = ledger:batches(function(envelopes, partition)
    hooks.before_put(envelopes)
    self:put_batch(envelopes, partition)
  end, PUT_BYTES, Bundle.MAX_SIZE)
  self.parks = ledger:script_batches("outbox_put", function()
    return 0
  end)
  self.retries = ledger:script_batches "outbox_park"
  self.replaces = ledger:script_batches "outbox_replace"
  self.forgets = ledger:batches(function(records, partition)
    self:forget_batch(records, partition)
  end)
  return self
end

---Gives an envelope its token, and its partition unless it has one. The token of a user's delayed send starts with its
---identity, so that `cancel` finds it.
---@param envelope moonpost.Envelope
function Outbox:address(envelope)
  local ledger, digest = self.ledger, identity.of(envelope.route or "", envelope.id or "")
  local cancellable = envelope.route and (envelope.delay or envelope.due_at)
  envelope.token = (cancellable and digest or "") .. ledger.ids:token()
  envelope.partition = envelope.partition or ledger:partition(digest)
end

---Records a new send by its `deadline`. Does not wait.
---@param envelope moonpost.Envelope
function Outbox:put(envelope)
  local ledger = self.ledger
  if envelope.delay or envelope.due_at then
    self:address(envelope)
  else
    envelope.partition = ledger.partitions > 1 and ledger:partition(identity.of(envelope.route, envelope.id)) or 0
  end
  self.puts[envelope.partition]:add(envelope, #envelope.body + #envelope.properties)
end

---@param batch moonpost.Batch
---@param envelope moonpost.Envelope
---@param consumer? string
local function write(batch, envelope, consumer)
  local entry = {}
  Outbox.append(entry, envelope)
  entry[#entry + 1] = consumer
  batch:call(entry, #envelope.body)
end

---Records a message that must not be refused, whatever the limit, and waits until that is done.
---@param envelope moonpost.Envelope
function Outbox:park(envelope)
  self:address(envelope)
  write((envelope.retry_of and self.retries or self.parks)[envelope.partition], envelope, envelope.retry_of)
end

---Notes that this process is publishing these records, so that its own scanner leaves them alone.
---@param envelopes moonpost.Envelope[]
function Outbox:take(envelopes)
  local in_flight = self.in_flight
  for index = 1, #envelopes do
    local envelope = envelopes[index]
    in_flight[(envelope.bundle or envelope).token] = true
  end
end

---@param token string
---@return boolean
function Outbox:is_taken(token)
  return self.in_flight[token] or self.in_flight[token:sub(1, Bundle.TOKEN_BYTES)] or false
end

---Deletes records. Does not wait.
---@param envelopes moonpost.Envelope[]
function Outbox:forget(envelopes)
  self.forgetting = self.forgetting + #envelopes
  local place = 1
  while envelopes[place] do
    local envelope = envelopes[place]
    if envelope.bundle then
      place = envelope.bundle:confirm(envelopes, place)
    else
      self.forgets[envelope.partition]:add(envelope)
      place = place + 1
    end
  end
end

---Leaves a record to the scanners, as it is.
---@param envelope moonpost.Envelope
function Outbox:leave(envelope)
  if envelope.bundle then
    envelope.bundle:break_up()
  end
  self.in_flight[envelope.token] = nil
end

---Rewrites a record with its count of attempts and its delay, and waits until that is done.
---@param envelope moonpost.Envelope
function Outbox:postpone(envelope)
  if envelope.bundle then
    envelope.bundle:break_up()
  end
  write(self.replaces[envelope.partition], envelope)
  self:leave(envelope)
end

---Deletes the record of a send that has failed for good.
---@param envelope moonpost.Envelope
function Outbox:drop(envelope)
  self:forget { envelope }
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
---@param deadline? number
---@param before? { at: number, token: string } Only those that were made before this, since the cancel may be late.
---@return integer? count
---@return moonpost.Error?
function Outbox:cancel(route, id, deadline, before)
  local ledger, digest, total = self.ledger, identity.of(route, id), 0
  -- A staged send is recorded in its consumer's partition, so each one is asked.
  for partition = 0, ledger.partitions - 1 do
    repeat
      local command = ledger:command("outbox_cancel", partition, native.hex(ledger.ids:token()), digest)
      if before then
        table.move({ (before.at * 1000 + 0.5) // 1, before.token }, 1, 2, #command + 1, command)
      end
      local count, err = ledger:send(command, deadline)
      if not count then
        return nil, err
      end
      total = total + count
    until count < 1000
  end
  return total
end

---Records a debounced send as a delayed one, in place of the one of its burst that still waits.
---@param envelope moonpost.Envelope
---@param record string
---@param call string A token that is the same if this call is repeated.
---@param deadline? number For a new send. Without it the send was accepted before, and is not refused.
---@return boolean? accepted False if the outbox is full.
---@return moonpost.Error?
function Outbox:debounce(envelope, record, call, deadline)
  local ledger, debounce, route = self.ledger, assert(envelope.intent.debounce), envelope.route or ""
  local burst, milliseconds = identity.of(route, debounce.key), duration.milliseconds
  local reply, err = ledger:send(
    ledger:command(
      "outbox_debounce",
      ledger:partition(burst),
      burst,
      call,
      deadline and 0 or 1,
      debounce.ticket or 0,
      milliseconds(debounce.wait),
      milliseconds(debounce.max),
      deadline and -(-self.limit // ledger.partitions) or 0,
      identity.of(route, envelope.id or "") .. call,
      record
    ),
    deadline
  )
  return reply and reply == 1, err
end

---Gives a debounced send that is to be staged its place among the others of its key.
---@param envelope moonpost.Envelope
---@param deadline number
---@return moonpost.Error?
function Outbox:draw_ticket(envelope, deadline)
  local ledger, debounce = self.ledger, assert(envelope.intent.debounce)
  local burst = identity.of(envelope.route or "", debounce.key)
  local ticket, err = ledger:send(ledger:command("outbox_ticket", ledger:partition(burst), burst), deadline)
  debounce.ticket = ticket and math.tointeger(tonumber(ticket))
  return err
end

---@package
---@param consumer string
---@param digest string
---@return string key
---@return integer partition
function Outbox:follow_up_key(consumer, digest)
  local partition = self.ledger:partition(digest)
  return ("%sfollow-up:%s:"):format(self.ledger:prefix(partition), consumer) .. digest, partition
end

---Has a commit note which of its staged sends have an intent, so that another worker can finish forwarding them.
---@param consumer string
---@param digest string
---@param staged moonpost.Staged
---@return boolean any
function Outbox:stage_follow_up(consumer, digest, staged)
  local tokens = {}
  for _, envelope in ipairs(staged.sends) do
    tokens[#tokens + 1] = envelope.intent and not (envelope.delay or envelope.due_at) and envelope.token or nil
  end
  if tokens[1] then
    table.insert(staged.writes, { "SET", self:follow_up_key(consumer, digest), table.concat(tokens), "EX", "86400" })
  end
  return tokens[1] ~= nil
end

---@param consumer string
---@param digest string
---@return moonpost.Envelope[] envelopes Those of them that are still in the outbox, in their order.
function Outbox:follow_up(consumer, digest)
  local ledger, envelopes, key, partition = self.ledger, {}, self:follow_up_key(consumer, digest)
  for token in (ledger:send { "GET", key } or ""):gmatch(("."):rep(16)) do
    local envelope = Envelope.read(ledger:send { "HGET", ledger:prefix(partition) .. "outbox", token } or "")
    if envelope and envelope.intent then
      envelope.token, envelope.partition, envelopes[#envelopes + 1] = token, partition, envelope
    end
  end
  return envelopes
end

---Does not wait.
---@param consumer string
---@param digest string
function Outbox:drop_follow_up(consumer, digest)
  self.ledger.loop:spawn(function()
    self.ledger:send { "UNLINK", (self:follow_up_key(consumer, digest)) }
  end)
end

---Frees the done marks and `success` records whose time is over.
---@param partition integer
---@param keep number Seconds to keep `success` records.
---@return boolean more
function Outbox:sweep(partition, keep)
  return self.ledger:call("sweep", partition, duration.milliseconds(keep)) == 1
end

return Outbox
