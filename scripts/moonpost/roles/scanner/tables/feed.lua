-- The scanner's work on one message table: claim what is due, wait for more, and prune what was sent.

local Condition = require "moonpost.async.condition"
local Link = require "moonpost.clients.link"
local RowBatch = require "moonpost.roles.scanner.tables.batch"
local Store = require "moonpost.roles.scanner.tables.store"
local client = require "moonpost.clients.sql"
local errors = require "moonpost.errors"

-- A batch gives up on the broker well before its claim lapses, so that no other scanner sends its rows as well.
local CLAIM_SECONDS, PUBLISH_SECONDS = 30, 20
-- One batch is claimed while another waits for its confirms.
local MAX_BATCHES = 2
local TURN_SECONDS, TURN_LOOK_SECONDS = 10, 0.25
-- A search for rows with a key reads through a whole backlog of rows without one, and the other way round. So one that
-- finds nothing rests for this many times as long as it took.
local SEARCH_REST, LONGEST_SEARCH_REST_SECONDS = 10, 5
local BROKER_LOOK_SECONDS, PRUNE_SECONDS, PING_SECONDS = 0.1, 10, 10

---@class moonpost.TableFeed
---@field spec moonpost.TableSpec
---@field link moonpost.Link
---@field refusal? moonpost.Error Trouble that waiting will not mend.
---@field stopped? boolean
---@field ended? boolean Its batches are settled and its connections closed.
---@field app moonpost.AppSpec
---@field private needs moonpost.TableNeeds
---@field private store? moonpost.TableStore
---@field private listener? moonpost.SqlConnection
---@field private found? boolean The table has answered once.
---@field private batches integer
---@field private lining_up? boolean One of the batches is of rows with a key.
---@field private resting table<string, number> Until when each kind of search rests.
---@field private news boolean Something has changed since the table was last looked at.
---@field private changed moonpost.Condition
---@field private pause moonpost.Condition Where the listener and the pruner wait.
local Feed = {}
Feed.__index = Feed

---@param needs moonpost.TableNeeds
---@param app moonpost.AppSpec
---@param spec moonpost.TableSpec
---@return moonpost.TableFeed
function Feed.start(needs, app, spec)
  local self = setmetatable({ needs = needs, app = app, spec = spec, batches = 0, news = false }, Feed)
  self.resting = { plain = 0, keyed = 0 }
  self.link = Link.new(needs.loop, needs.log, "table " .. (spec.database and spec.database .. "/" or "") .. spec.table)
  self.changed, self.pause = Condition.new(), Condition.new()
  needs.loop:spawn(self.scan, self)
  return self
end

function Feed:wake()
  self.news = true
  self.changed:notify_all()
end

function Feed:stop()
  self.stopped = true
  self:wake()
  self.pause:notify_all()
  if self.listener then
    self.listener:close()
  end
end

---Runs something that uses the database, and keeps the link's health.
---@private
---@param fn function
---@param ... any
---@return boolean ok
---@return any result
function Feed:try(fn, ...)
  local ok, result = pcall(fn, ...)
  if ok then
    return true, result
  elseif not errors.is(result) then
    error(result, 0)
  end
  local message = ("message table %s: %s"):format(self.spec.table, result.message)
  if result.kind == "missing_table" then
    message = message .. " (create it with `moonpost schema --apply`)"
  end
  local lasting = not self.store or (result.sqlstate or ""):find "^42"
  self.refusal = lasting and errors.new("refused", message) or nil
  if not self.stopped then
    self.link:fail(errors.new(result.code == "refused" and "sql" or result.code, message))
  end
  return false
end

---Only PostgreSQL can tell of a new row. Polling covers whatever this misses, so its failures are not reported.
---@private
---@param store moonpost.TableStore
function Feed:listen(store)
  local failures = 0
  while not self.stopped do
    local connection <close> = store:listener()
    self.listener = connection
    function connection.on_news()
      self:wake()
      if connection.closed then
        self.pause:notify_all()
      end
    end
    local listening = pcall(store.listen, store, connection)
    failures = listening and 1 or failures + 1
    self:wake()
    while listening and not connection.closed do
      if not self.pause:wait(PING_SECONDS, true) then
        store:ping(connection)
      end
    end
    if not self.stopped then
      self.link:back_off(failures)
    end
  end
end

---@private
---@param store moonpost.TableStore
function Feed:prune(store)
  local complaint
  while not self.stopped do
    ---@type boolean, any
    local ok, result = pcall(store.prune, store, self.spec.keep)
    if not ok and result.code == "refused" and not self.refusal and result.message ~= complaint then
      complaint = result.message
      self.needs.log:warn("sent rows cannot be pruned: " .. complaint, { table = self.spec.table })
    end
    if not (ok and result or self.stopped) then
      self.pause:wait(math.min(PRUNE_SECONDS, self.spec.keep), true)
    end
  end
end

---If the outcomes cannot be written before the claim lapses, the rows go again, and consumers drop the duplicates.
---@private
---@param rows moonpost.TableRow[]
function Feed:publish(rows)
  local now, failures = self.needs.loop.now, 0
  local lapse = now() + CLAIM_SECONDS
  local batch = RowBatch.publish(self.needs, self.app, self.spec.table, rows, PUBLISH_SECONDS)
  while not self:try(batch.record, batch, self.store) and now() < lapse and not self.stopped do
    failures = failures + 1
    self.link:back_off(failures, lapse)
  end
end

---Whoever sends rows with a key begins with the first that are not marked as sent, so their order holds however many
---scanners do it, and wherever one dies. Taking turns only spares duplicates.
---@private
function Feed:line_up()
  local needs = self.needs
  local turn = needs.take_turn("table " .. self.spec.table, TURN_SECONDS)
  if turn then
    local ok, rows = self:try(self.store.first_keyed, self.store, self.app.limits.body)
    if ok and rows[1] then
      self:publish(rows)
    end
    turn()
  else
    self.pause:wait(TURN_LOOK_SECONDS, true)
  end
  self.lining_up = false
end

---@private
---@param work fun(self: moonpost.TableFeed, rows: moonpost.TableRow[]?)
---@param rows? moonpost.TableRow[]
function Feed:start_batch(work, rows)
  self.batches = self.batches + 1
  self.needs.loop:spawn(function()
    work(self, rows)
    self.batches = self.batches - 1
    self:wake()
  end)
end

---@private
---@param kind "plain"|"keyed"
---@param find fun(): boolean Whether it has found any rows.
---@return number seconds Until it can be made, if it is resting. Otherwise infinity.
function Feed:search(kind, find)
  local now = self.needs.loop.now
  local began = now()
  if began < self.resting[kind] then
    return self.resting[kind] - began
  elseif not find() then
    self.resting[kind] = now() + math.min(SEARCH_REST * (now() - began), LONGEST_SEARCH_REST_SECONDS)
  end
  return math.huge
end

---Looks at the table once. It claims nothing while the broker is away or blocked.
---@private
---@return number? seconds Until there is more to do, if that is known.
function Feed:look()
  local needs, name, database = self.needs, self.spec.table, self.spec.database
  local store = self.store
    or Store.new(needs.loop, client.target(needs.loop.host, needs.sql_url(database), database), name)
  self.store = store
  local due = store:next_due()
  if not self.found then
    self.found = true
    needs.loop:spawn(self.prune, self, store)
    if store.dialect == "postgres" then
      needs.loop:spawn(self.listen, self, store)
    end
  end
  if not due or due > 0 then
    return due
  elseif self.stopped or not needs.publisher:usable() then
    self.news = true
    return nil
  end
  local plain_in = self:search("plain", function()
    local rows = store:claim(CLAIM_SECONDS, self.app.limits.body)
    if rows[1] then
      self.news = true
      self:start_batch(self.publish, rows)
    end
    return rows[1] ~= nil
  end)
  local keyed_in = self:search("keyed", function()
    if store.has_keys and not self.lining_up and store:any_keyed() then
      self.lining_up = true
      self:start_batch(self.line_up)
    end
    return self.lining_up == true
  end)
  local soonest = math.min(plain_in, keyed_in)
  return soonest < math.huge and soonest or nil
end

---@private
---@param due? number
function Feed:rest(due)
  local timer = due and self.needs.loop:after(math.max(due, 0.001), self.wake, self)
  if not self.news then
    self.changed:wait(self.spec.poll, true)
  end
  while not self.stopped and (self.batches >= MAX_BATCHES or not self.needs.publisher:usable()) do
    self.changed:wait(BROKER_LOOK_SECONDS, true)
  end
  if timer then
    timer:cancel()
  end
end

---@private
function Feed:scan()
  local failures = 0
  while not self.stopped do
    self.news = false
    local ok, due = self:try(self.look, self)
    failures = ok and 0 or failures + 1
    if ok then
      self.refusal = nil
      self.link:recover()
      self:rest(due)
    elseif not self.stopped then
      self.link:back_off(failures)
    end
  end
  while self.batches > 0 do
    self.changed:wait()
  end
  if self.store then
    self.store:close()
  end
  self.ended = true
end

---@return boolean
function Feed:idle()
  return self.ended or (self.link.trouble ~= nil and self.batches == 0)
end

return Feed
