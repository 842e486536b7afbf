-- The failed store: one record per message and consumer, or per send that never got through.

local ClaimState = require "moonpost.ledger.claim_state"
local Notice = require "moonpost.message.notice"
local Outbox = require "moonpost.ledger.outbox"
local Raised = require "moonpost.message.raised"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local likeness = require "moonpost.ledger.likeness"
local native = require "moonpost.native"
local search = require "moonpost.message.search"
local text = require "moonpost.text"

local PAGE, SEARCH_STRETCH = 500, 200
local STATUSES = { "failed", "replaying", "success" }
local FIELDS = { "id", "consumer", "route", "routing_key", "stage", "status", "error", "uncertain", "cause" }
local TIMES = { "first_failed_at", "failed_at", "changed_at", "replaced_at" }
local NUMBERS = { "round", "resends", table.unpack(TIMES) }

---@class moonpost.FailureRecord
---@field ref string Names this record and no other.
---@field version string Changes with its status, its round, or the message that a replay would use.
---@field id string
---@field consumer? string
---@field route? string
---@field routing_key? string
---@field stage "consume"|"write"|"publish"|"check"
---@field status "failed"|"replaying"|"success"
---@field error string
---@field cause string The same for records that failed alike.
---@field uncertain? string The once step whose outcome is unknown.
---@field round integer
---@field first_failed_at number Unix seconds.
---@field failed_at number
---@field changed_at number
---@field resends integer How often its id was sent again while it was unresolved.
---@field replaced_at? number When the message that a replay uses was last replaced.
---@field size integer Of its stored messages, in bytes.

---@alias moonpost.StoreOutcome "failed"|"success"|"resent"|"replaced"|"ignored"

---A failure record with its message, as that first failed. `on_failed` and `on_recovered` get one.
---@class moonpost.Failure: moonpost.FailureRecord, moonpost.StoredMessage
---@field replacement? moonpost.StoredMessage What a replay sends in its place.
---@field attempts integer
---@field stack string[] Where the last error was raised, as "file:line", innermost first.
---@field release? string The release whose code raised it.
---@field errors moonpost.AttemptError[]
---@field steps table<string, any> Each finished step's result.
---@field step_order string[] Their names, in the order in which they finished.
---@field journal? moonpost.ShownEntry[] For an operator, if it has waited or has something to undo.

---@class moonpost.FailureQuery
---@field statuses? string[]
---@field cause? string Only records of status `failed` have one.
---@field since? number Unix seconds.
---@field words? string From `search.fold`: text that the id, consumer, route, routing key or error holds.
---@field cursor? integer

---@class moonpost.Failures
---@field private ledger moonpost.Ledger
---@field private stores table<integer, moonpost.Batch>
---@field private settles table<integer, moonpost.Batch>
local Failures = {}
Failures.__index = Failures
Failures.STATUSES = STATUSES

---@param ledger moonpost.Ledger
---@return moonpost.Failures
function Failures.new(ledger)
  local stores, settles = ledger:script_batches "failure_store", ledger:script_batches "hooks_settle"
  return setmetatable({ ledger = ledger, stores = stores, settles = settles }, Failures)
end

---@param owner string A consumer, or "@" and a stage.
---@param digest string
---@return string ref
function Failures.ref(owner, digest)
  return owner .. ":" .. native.hex(digest)
end

---@param ref string
---@return string key
local function key_of(ref)
  local owner, digits = ref:match("^(.*:)(" .. ("%x"):rep(28) .. ")$")
  return (owner or ":") .. text.unhex(digits or ("0"):rep(28))
end

---@param ref string
---@return string digest
function Failures.digest(ref)
  return key_of(ref):sub(-14)
end

---@param notice moonpost.Notice
---@param parcel string The notice with its message.
---@return moonpost.StoreOutcome
function Failures:store(notice, parcel)
  local check, alike = notice.check, likeness(notice.error, Raised.read(notice.raised))
  local cause = ("%s\n%s\n%s"):format(notice.consumer or notice.route or "", notice.stage, alike)
  local entry = {
    (notice.consumer or ("@" .. notice.stage)) .. ":" .. notice.digest,
    cause,
    notice.id,
    notice.resend or "",
    notice.hollow and 0 or 1,
    notice.consumer or "",
    notice.route or "",
    notice.routing_key or "",
    notice.stage,
    notice.round or 0,
    notice.error,
    notice.uncertain or "",
    notice.stage == "check" and check and table.concat(check.expect, "\n") or "",
    parcel,
  }
  return self.stores[self.ledger:partition(notice.digest)]:call(entry, #parcel)
end

---@private
---@param keys string[]
---@param deadline? number
---@return moonpost.FailureRecord[] records In the order of the keys, less any that are gone.
function Failures:read(keys, deadline)
  local ledger, commands, found, records = self.ledger, {}, {}, {}
  for _, key in ipairs(keys) do
    local partition = ledger:partition(key)
    if not commands[partition] then
      local command = ledger:command("failure_read", partition, #FIELDS + #NUMBERS, table.unpack(FIELDS))
      commands[partition] = table.move(NUMBERS, 1, #NUMBERS, #command + 1, command)
    end
    table.insert(commands[partition], key)
  end
  for _, partition in ipairs(text.keys(commands)) do
    local command = commands[partition]
    for index, values in ipairs(errors.check(ledger:send(command, deadline))) do
      found[command[5 + #FIELDS + #NUMBERS + index]] = values[1] and values or nil
    end
  end
  for _, key in ipairs(keys) do
    local values = found[key]
    if values then
      local record = {} ---@type table<string, any>
      record.ref = Failures.ref(key:sub(1, -16), key:sub(-14))
      for index, name in ipairs(FIELDS) do
        record[name] = values[index] ~= "" and values[index] or nil
      end
      for index, name in ipairs(NUMBERS) do
        record[name] = tonumber(values[#FIELDS + index]) or 0
      end
      record.version = ("%s-%s-%s-%s"):format(record.status, record.round, record.changed_at, record.replaced_at)
      for _, name in ipairs(TIMES) do
        record[name] = record[name] / 1000
      end
      record.replaced_at, record.size = record.replaced_at > 0 and record.replaced_at or nil, values[#values]
      record.id, record.error = record.id or "", record.error or ""
      records[#records + 1] = record
    end
  end
  return records
end

---Like all that read the store, it raises if Redis stays away until the deadline.
---@param ref string
---@param deadline? number
---@return moonpost.FailureRecord?
function Failures:get(ref, deadline)
  return self:read({ key_of(ref) }, deadline)[1]
end

---@param ref string
---@param which "notice"|"replacement" The last failure's, or a later message's.
---@param deadline? number
---@return moonpost.Notice? notice Absent for stage `write`.
function Failures:notice(ref, which, deadline)
  local ledger, key = self.ledger, key_of(ref)
  local command = ledger:command("failure_read", ledger:partition(key), 1, which, key)
  return (Notice.read(errors.check(ledger:send(command, deadline))[1][1] or "", true))
end

---@param record moonpost.FailureRecord
---@param deadline? number
---@return moonpost.Notice? notice With the message that a replay would send.
function Failures:next_message(record, deadline)
  return self:notice(record.ref, record.replaced_at and "replacement" or "notice", deadline)
end

---A record with its message.
---@param record moonpost.FailureRecord
---@param limits moonpost.Limits
---@param deadline? number
---@param consumer? string One whose state of the message is wanted too.
---@return moonpost.Failure
---@return moonpost.ClaimState?
function Failures:detail(record, limits, deadline, consumer)
  local ledger, key = self.ledger, key_of(record.ref)
  local command = ledger:command("failure_messages", ledger:partition(key), key, consumer or "")
  local reply, replaced = errors.check(ledger:send(command, deadline)), record.replaced_at
  local notice = Notice.read(reply[1] or "", true)
  local failure = Notice.message(replaced and Notice.read(reply[2] or "", true) or notice, limits) --[[@as table]]
  local replacement = replaced and Notice.read(reply[3] or "", true)
  failure.replacement = replacement and Notice.message(replacement, limits) or nil
  failure.attempts, failure.errors, failure.steps = Notice.history(notice)
  failure.step_order = Notice.step_order(failure.steps, notice and notice.step_places)
  local raised = Raised.read(notice and notice.raised)
  failure.stack, failure.release = raised.stack, raised.release
  for field, value in pairs(record) do
    failure[field] = value
  end
  return failure, reply[4] and ClaimState.read(reply[4])
end

---@param id string
---@param deadline? number
---@return moonpost.FailureRecord[]
function Failures:find(id, deadline)
  local keys, records = {}, {}
  for partition = 0, self.ledger.partitions - 1 do
    local index = self.ledger:prefix(partition) .. "failures:ids"
    local command = { "ZRANGEBYLEX", index, "[" .. id .. "\0", "(" .. id .. "\1", "LIMIT", 0, PAGE }
    for _, member in ipairs(errors.check(self.ledger:send(command, deadline))) do
      keys[#keys + 1] = member:sub(#id + 2)
    end
  end
  for _, record in ipairs(self:read(keys, deadline)) do
    records[#records + 1] = record.id == id and record or nil
  end
  return records
end

---Records by the time of their last change, newest first. Changing them does not disturb the pages that follow.
---@param query moonpost.FailureQuery
---@param most? integer
---@param deadline? number
---@return moonpost.FailureRecord[] records
---@return integer? cursor For the next page, if there may be one. With `words`, even an empty page may have it.
---@return integer scanned How many records it looked at.
function Failures:page(query, most, deadline)
  most = math.min(most or PAGE, PAGE)
  local highest = query.cursor and "(" .. query.cursor or "+inf"
  local lowest = query.since and math.floor(query.since * 1000000) or "-inf"
  local words = query.words and { query.words, table.unpack(search.letters(query.words)) } or {}
  local ledger, entries, keys, scanned, reached = self.ledger, {}, {}, 0, 0
  for partition = 0, ledger.partitions - 1 do
    for _, status in ipairs(query.cause and { "failed" } or query.statuses or STATUSES) do
      local index = ledger:prefix(partition) .. (query.cause and "cause:" .. query.cause or "failures:" .. status)
      local command = query.words
          and ledger:command("failure_search", partition, index, highest, lowest, SEARCH_STRETCH, table.unpack(words))
        or { "ZREVRANGEBYSCORE", index, highest, lowest, "WITHSCORES", "LIMIT", 0, most }
      local reply = errors.check(ledger:send(command, deadline))
      scanned = scanned + (query.words and reply[2] or #reply // 2)
      if query.words then
        reply, reached = reply[1], math.max(reached, math.floor(tonumber(reply[3]) or 0))
      end
      for at = 1, #reply, 2 do
        entries[#entries + 1] = { key = reply[at], score = math.floor(tonumber(reply[at + 1]) or 0) }
      end
    end
  end
  table.sort(entries, function(a, b)
    return a.score > b.score or (a.score == b.score and a.key < b.key)
  end)
  local cursor = math.max(reached, entries[most] and entries[most].score or 0)
  for _, entry in ipairs(entries) do
    keys[#keys + 1] = entry.score >= cursor and entry.key or nil
  end
  return self:read(keys, deadline), cursor > 0 and cursor or nil, scanned
end

---@class moonpost.Cause
---@field cause string
---@field owner string The consumer or route.
---@field stage string
---@field error string
---@field count integer
---@field first_at number
---@field last_at number

---The groups of `failed` records, largest first. It looks at no more than about 10,000 in each partition.
---@param deadline? number
---@return moonpost.Cause[]
function Failures:causes(deadline)
  local ledger, by_cause, groups = self.ledger, {}, {}
  for partition = 0, ledger.partitions - 1 do
    local cursor, seen = "0", {}
    for _ = 1, 50 do
      local reply = errors.check(ledger:send(ledger:command("failure_causes", partition, cursor), deadline))
      for at = 2, #reply, 4 do
        local cause = reply[at]
        local group = by_cause[cause]
        if not group then
          group = { cause = cause, count = 0, first_at = math.huge, last_at = 0 }
          group.owner, group.stage, group.error = cause:match "^([^\n]*)\n([^\n]*)\n(.*)$"
          by_cause[cause], groups[#groups + 1] = group, group
        end
        group.count, seen[cause] = group.count + (seen[cause] and 0 or reply[at + 1]), true
        group.first_at = math.min(group.first_at, reply[at + 2] / 1000000)
        group.last_at = math.max(group.last_at, reply[at + 3] / 1000000)
      end
      cursor = reply[1]
      if cursor == "0" then
        break
      end
    end
  end
  table.sort(groups, function(a, b)
    return a.count > b.count or (a.count == b.count and a.cause < b.cause)
  end)
  return groups
end

---Starts the next round with an envelope, which is then an outbox record in this record's partition.
---@param record moonpost.FailureRecord
---@param envelope moonpost.Envelope
---@param step? "happened"|"rerun"
---@param deadline? number
---@param edited? moonpost.Notice Its message with a corrected body, which the record keeps beside the original.
---@param undo? string Why that round is to call its undos, in place of going on.
---@return boolean replayed False if the record has changed since it was read.
function Failures:replay(record, envelope, step, deadline, edited, undo)
  local ledger, key = self.ledger, key_of(record.ref)
  envelope.token, envelope.partition = ledger.ids:token(), ledger:partition(key)
  local command = ledger:command("failure_replay", envelope.partition, key, record.round)
  Outbox.append(command, envelope)
  table.move({ record.uncertain or "", step or "", record.version, undo or "" }, 1, 4, #command + 1, command)
  command[#command + 1] = edited and Notice.write(edited)
  return errors.check(ledger:send(command, deadline)) == 1
end

---@param record moonpost.FailureRecord
---@param deadline? number
---@return boolean discarded False if the record has changed since it was read.
function Failures:discard(record, deadline)
  local ledger, key = self.ledger, key_of(record.ref)
  return errors.check(
    ledger:send(
      ledger:command("failure_discard", ledger:partition(key), key, record.round, 0, record.version),
      deadline
    )
  ) == 1
end

---Deletes a record whose replay has failed under another identity, and so has a record of its own.
---@param record moonpost.FailureRecord
function Failures:supersede(record)
  local key = key_of(record.ref)
  self.ledger:call("failure_discard", self.ledger:partition(key), key, record.round, 1)
end

---@param ref string
function Failures:resolve(ref)
  local key = key_of(ref)
  self.ledger:call("failure_resolve", self.ledger:partition(key), key)
end

---@class moonpost.OwedHook
---@field ref string
---@field hook "on_failed"|"on_recovered"
---@field number integer
---@field failures integer
---@field size integer
---@field claim string Tells this claim from a later one.

---@param partition integer
---@param app { on_failed: function?, on_recovered: function? }
---@param room { calls: integer, bytes: integer }
---@param seconds number How long they are ours.
---@return moonpost.OwedHook[]
---@return number? next_due
function Failures:claim_hooks(partition, app, room, seconds)
  local hooks, owed = (app.on_failed and "f" or "") .. (app.on_recovered and "r" or ""), {}
  local reply =
    self.ledger:call("hooks_claim", partition, hooks, room.calls, room.bytes, duration.milliseconds(seconds))
  for at = 2, #reply, 6 do
    owed[#owed + 1] = {
      ref = Failures.ref(reply[at]:sub(1, -16), reply[at]:sub(-14)),
      hook = ({ f = "on_failed", r = "on_recovered" })[reply[at + 1]],
      number = reply[at + 2],
      failures = reply[at + 3],
      size = reply[at + 4],
      claim = reply[at + 5],
    }
  end
  return owed, reply[1] >= 0 and reply[1] / 1000 or nil
end

---@return boolean owed Whether any call of a hook is still to be made.
function Failures:owe_hooks()
  for partition = 0, self.ledger.partitions - 1 do
    if self.ledger:send { "ZCARD", self.ledger:prefix(partition) .. "failures:owed" } > 0 then
      return true
    end
  end
  return false
end

---@param owed moonpost.OwedHook
---@param retry_in? number If it failed.
function Failures:settle_hook(owed, retry_in)
  local key = key_of(owed.ref)
  local entry = { key, owed.number, retry_in and owed.failures + 1 or 0, duration.milliseconds(retry_in or 0) }
  entry[5] = owed.claim
  self.settles[self.ledger:partition(key)]:call(entry)
end

return Failures
