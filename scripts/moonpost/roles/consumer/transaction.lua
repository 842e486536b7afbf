-- `msg:transaction`: a step whose record is a row of the inbox, in the user's own SQL transaction.
--
--   enter    begin, and insert a row for each message. A row that is there means that its transaction has committed.
--   run      call the function, if any message is fresh. What it stages is kept apart.
--   commit   write the result and what was staged into the new rows, and commit.
--   stage    give each attempt what its row holds, to be committed in the ledger with its done mark.
--
-- The database alone decides whether the function's SQL has happened. So after a deadlock or a lost connection, even
-- one that took the commit's answer with it, it is safe to start again from the top.

local Envelope = require "moonpost.message.envelope"
local Inbox = require "moonpost.message.inbox"
local Link = require "moonpost.clients.link"
local Transaction = require "moonpost.clients.sql.transaction"
local client = require "moonpost.clients.sql"
local errors = require "moonpost.errors"
local faults = require "moonpost.app.faults"
local guard = require "moonpost.app.guard"
local handle = require "moonpost.clients.sql.handle"
local schema = require "moonpost.app.schema"
local steps = require "moonpost.roles.consumer.steps"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local MAX_RUNS = 5
local CONFLICTS = { deadlock = true, serialization = true }
-- These keep every message from entering, so no message is to blame.
local OBSTACLES = { read_only = true, missing_table = true, lock_timeout = true }
local check_options = schema.record { database = { schema.of_type "string" } }

---@class moonpost.Attempt
---@field unanswered? moonpost.SqlPool It gave up on this database in a transaction.

---@class moonpost.Scope
---@field staging? moonpost.Staging

---Where the function of a transaction stages, since a rollback must take that back.
---@class moonpost.Staging
---@field ended? boolean
---@field [moonpost.Attempt] { staged: moonpost.Staged? }

---One call, through all its runs.
---@class moonpost.TransactionCall
---@field attempts moonpost.Attempt[]
---@field scope moonpost.Scope
---@field name string
---@field fn fun(tx: moonpost.Tx, fresh: moonpost.Attempt[]): any, any
---@field database? string
---@field inbox moonpost.Inbox
---@field link moonpost.Link Logs what stands in the way of the inbox, and paces the tries.
---@field open? moonpost.SqlTransaction That of the latest run.
---@field entered? boolean The latest run has got past the inbox.

local transaction = {}

---@type table<moonpost.SqlPool, { inbox: moonpost.Inbox, link: moonpost.Link }>
local known = setmetatable({}, { __mode = "k" })

---@param attempts moonpost.Attempt[]
---@param event string
---@param name string
local function emit(attempts, event, name)
  for _, attempt in ipairs(attempts) do
    attempt.consumer.needs.events:emit(event, attempt.delivery, name)
  end
end

---@param attempts moonpost.Attempt[]
---@param name string
---@return moonpost.InboxKeys
local function keys_of(attempts, name)
  local keys = { consumer = attempts[1].delivery.consumer, name = name }
  for index, attempt in ipairs(attempts) do
    keys[index] = attempt.delivery.digest
  end
  return keys
end

---@param attempts moonpost.Attempt[]
---@return moonpost.Attempt[] undecided Those that a batch handler has not rejected, retried or deferred.
local function undecided(attempts)
  local left = {}
  for _, attempt in ipairs(attempts) do
    left[#left + 1] = not attempt.verdict and attempt or nil
  end
  return left
end

---Calls the function, and writes what came of it into the rows.
---@param call moonpost.TransactionCall
---@param fresh moonpost.Attempt[]
---@return moonpost.InboxRecord[]? records For each of them. Nil if it has decided on one, which then must not commit.
local function run_fresh(call, fresh)
  local open = call.open --[[@as moonpost.SqlTransaction]]
  local scope, staging = call.scope, {}
  for _, attempt in ipairs(fresh) do
    steps.refuse_if_undoing(attempt)
    staging[attempt] = {}
  end
  scope.staging = staging
  open:enter()
  emit(fresh, "step", call.name)
  local ok, result, err = xpcall(call.fn, faults.keep, handle.new(open), fresh)
  scope.staging, staging.ended = nil, true
  if not ok then
    error(result, 0)
  elseif #undecided(fresh) < #fresh then
    return nil
  end
  local encoded, reason = steps.encode(fresh[1], (handle.check(result, err)))
  if not encoded then
    local message = "the result of transaction %s cannot be kept as JSON, so it was rolled back: %s"
    error(errors.new("invalid", message:format(text.quote(call.name), reason), { permanent = true }), 0)
  end
  emit(fresh, "step_ended", call.name)
  local records = {}
  for index, attempt in ipairs(fresh) do
    records[index] = { result = encoded, staged = staging[attempt].staged }
  end
  call.inbox:write(open, keys_of(fresh, call.name), records)
  return records
end

---Notes a wait for the database that the attempt's deadline, or the statement's, has cut short.
local Watch = {
  ---@param self { call: moonpost.TransactionCall }
  __close = function(self)
    local call = self.call
    local open = call.open --[[@as moonpost.SqlTransaction]]
    local attempt = call.scope.attempt or call.attempts[1]
    if not call.entered then
      attempt.stalled = true
    elseif open:unanswered() then
      attempt.unanswered = open.pool
    end
  end,
}

---One run, from BEGIN to COMMIT.
---@param call moonpost.TransactionCall
---@return table<string, moonpost.InboxRecord>? records By digest. Nil if it was rolled back, to go on with fewer.
---@return moonpost.Attempt[]? fresh
local function run_once(call)
  local open <close> = Transaction.new(call.inbox.pool, call.scope)
  call.open, call.entered = open, false
  local _ <close> = setmetatable({ call = call }, Watch)
  local keys, fresh = keys_of(call.attempts, call.name), {}
  table.sort(keys)
  open:begin()
  local records = call.inbox:enter(open, keys, (string.unpack("i8", open.pool.loop.host.random(8))))
  call.entered = true
  call.link:recover()
  for _, attempt in ipairs(call.attempts) do
    fresh[#fresh + 1] = not records[attempt.delivery.digest] and attempt or nil
  end
  local written = not fresh[1] and {} or run_fresh(call, fresh)
  if not written then
    return nil
  end
  for index, record in ipairs(written) do
    records[fresh[index].delivery.digest] = record
  end
  open:commit()
  emit(fresh, "step_recorded", call.name)
  return records, fresh
end

---Waits before another try to enter. Past the deadline, or if the consumer is stopping, it ends the attempt for free.
---@param call moonpost.TransactionCall
---@param err moonpost.Error
---@param failures integer
---@param deadline number
local function wait_out(call, err, failures, deadline)
  local first, pool = call.attempts[1], call.inbox.pool
  if err.kind == "missing_table" then
    err = errors.new("unavailable", call.inbox:absence(call.database), { kind = err.kind })
  end
  if not (pool.link and pool.link.trouble) then
    call.link:fail(errors.new("unavailable", err.message))
  end
  if pool.loop.now() >= deadline or not first.consumer.intake.taking then
    (call.scope.attempt or first).outage = true
    error(err, 0)
  end
  call.link:back_off(failures, deadline)
end

---@param call moonpost.TransactionCall
---@return table<string, moonpost.InboxRecord> records
---@return moonpost.Attempt[] fresh
local function persist(call)
  local deadline = call.inbox.pool.loop.now() + call.scope.generation.app.server_timeout
  local runs, failures = 0, 0
  while call.attempts[1] do
    ---@type boolean, any, any
    local ok, result, fresh = xpcall(run_once, faults.keep, call)
    if ok and result then
      return result, fresh
    end
    -- The function may have caught the database's error, or raised another, so that is taken from the transaction.
    local cause = call.open.doomed or not call.entered and errors.is(result) and result or {}
    if ok then
      call.attempts = undecided(call.attempts)
    elseif not call.entered and (cause.code == "unavailable" or cause.code == "timeout" or OBSTACLES[cause.kind]) then
      failures = failures + 1
      wait_out(call, cause, failures, deadline)
    elseif runs + 1 < MAX_RUNS and (CONFLICTS[cause.kind] or cause.code == "unavailable" or cause.uncertain) then
      runs = runs + 1
    else
      error(result, 0)
    end
  end
  return {}, {}
end

---@param attempt moonpost.Attempt
---@param kept moonpost.Staged
local function stage(attempt, kept)
  local staged, needs = steps.staged(attempt), attempt.consumer.needs
  for _, envelope in ipairs(kept.sends) do
    envelope.partition, envelope.from_inbox = needs.ledger:partition(attempt.delivery.digest), true
    needs.outbox:address(envelope)
    table.insert(staged.sends, envelope)
    staged.replied = staged.replied or envelope.route == Envelope.REPLY
  end
  table.move(kept.writes, 1, #kept.writes, #staged.writes + 1, staged.writes)
  staged.bytes = staged.bytes + kept.bytes
end

---@param attempts moonpost.Attempt[] Of one consumer.
---@param name any
---@param fn fun(tx: moonpost.Tx, fresh: moonpost.Attempt[]): any, any
---@param options any
---@param stop fun(attempt: moonpost.Attempt, reason: moonpost.Error)
---@return any result The function's, or if it did not run, the one that the first message's row has.
function transaction.run(attempts, name, fn, options, stop)
  task.waitable()
  local scope, app, needs = guard.scope(), attempts[1].generation.app, attempts[1].consumer.needs
  local chosen = options ~= nil and check_options(options, "msg:transaction: options").database
  local database = client.named(app, chosen or app.inbox.database)
  local pool = needs.database(database)
  if scope.step_key or Transaction.current(pool, scope) then
    errors.raise("invalid", "msg:transaction cannot be called inside a step or another transaction: call it outside")
  end
  for _, attempt in ipairs(attempts) do
    steps.reserve(attempt, name, "msg:transaction")
  end
  attempts = undecided(attempts)
  steps.pin_all(attempts, stop)
  local own = known[pool]
  if not own or own.inbox.name ~= app.inbox.table then
    own = { inbox = Inbox.new(pool, app.name, app.inbox.table), link = Link.new(needs.loop, needs.log, "inbox") }
    known[pool] = own
  end
  local call = { attempts = attempts, scope = scope, name = name, fn = fn, database = database }
  call.inbox, call.link = own.inbox, own.link
  local records, fresh = persist(call)
  for _, attempt in ipairs(call.attempts) do
    local kept = records[attempt.delivery.digest].staged
    if kept then
      stage(attempt, kept)
    end
  end
  local first = fresh[1] or call.attempts[1]
  return first and steps.decode(records[first.delivery.digest].result)
end

---After a handler has given up while its database owed it an answer: a slow statement is charged, and an outage is not.
---May wait.
---@param attempt moonpost.Attempt
function transaction.finish(attempt)
  local pool = attempt.unanswered --[[@as moonpost.SqlPool]]
  attempt.unanswered = nil
  attempt.outage = attempt.outage or pool.link.troubled_at >= attempt.began or not pool:answers()
end

return transaction
