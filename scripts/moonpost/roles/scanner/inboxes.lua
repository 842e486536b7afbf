-- Looks after the inbox of each of the app's databases: says when the table is missing, and prunes its old rows.
--
-- An app need not declare `inbox`, so every database whose URL is set is looked at. Only a declared one must have it.

local Claims = require "moonpost.ledger.claims"
local Condition = require "moonpost.async.condition"
local Inbox = require "moonpost.message.inbox"
local errors = require "moonpost.errors"

local LOOK_SECONDS, RETRY_SECONDS, SHORTEST_SECONDS = 60, 1, 0.5

---@class moonpost.InboxNeeds
---@field loop moonpost.Loop
---@field log moonpost.Log
---@field ledger moonpost.Ledger
---@field prunes boolean The worker is a scanner.
---@field has_url fun(database: string?): boolean
---@field database fun(database: string?): moonpost.SqlPool

---@class moonpost.InboxWatch
---@field database? string
---@field looked? boolean The table has been found.
---@field away? boolean The database has been tried, and did not answer.
---@field refusal? moonpost.Error
---@field said? string What was last logged.

---@class moonpost.Inboxes: moonpost.Part
---@field package needs moonpost.InboxNeeds
---@field package app moonpost.AppSpec
---@field package watches table<string, moonpost.InboxWatch> By database; the default one's name is empty.
---@field package pause moonpost.Condition
local Inboxes = {}
Inboxes.__index = Inboxes

---@param needs moonpost.InboxNeeds
---@return moonpost.Inboxes
function Inboxes.start(needs)
  return setmetatable({ needs = needs, watches = {}, pause = Condition.new() }, Inboxes)
end

---@package
---@param database? string
---@return boolean
function Inboxes:required(database)
  return self.app.inbox.declared and self.app.inbox.database == database
end

---Deletes a few rows. The row of a message that may run again is all that keeps its SQL from repeating, so it stays.
---@package
---@param inbox moonpost.Inbox
---@return boolean more
function Inboxes:prune(inbox)
  local groups, count = inbox:expired(self.app.inbox.keep)
  for _, keys in ipairs(groups) do
    local unresolved = Claims.unresolved(self.needs.ledger, keys.consumer, keys)
    local kept, gone = { consumer = keys.consumer, name = keys.name }, { consumer = keys.consumer, name = keys.name }
    for _, digest in ipairs(keys) do
      table.insert(unresolved[digest] and kept or gone, digest)
    end
    inbox:change("renew", kept)
    inbox:change("delete", gone)
  end
  return count == Inbox.STEP_ROWS
end

---@package
---@param watch moonpost.InboxWatch
---@return boolean more
function Inboxes:look(watch)
  local inbox = Inbox.new(self.needs.database(watch.database), self.app.name, self.app.inbox.table)
  if not inbox:exists() then
    error(errors.new("missing", inbox:absence(watch.database), { kind = "missing_table" }), 0)
  end
  watch.looked, watch.refusal = true, nil
  return self.needs.prunes and self:prune(inbox)
end

---@package
---@param watch moonpost.InboxWatch
---@param err moonpost.Error
function Inboxes:complain(watch, err)
  local required, absent = self:required(watch.database), err.kind == "missing_table"
  -- The pool has logged an outage. Anything else will not pass by waiting.
  if err.code == "unavailable" or err.code == "timeout" then
    watch.away = true
  elseif required and not watch.looked then
    watch.refusal = errors.new("refused", "inbox: " .. err.message)
  elseif watch.said ~= err.message and (watch.looked or absent) then
    local log = self.needs.log
    local say = watch.looked and log.warn or log.info
    watch.said = err.message
    say(log, absent and err.message or "the inbox cannot be pruned: " .. err.message)
  end
end

---@package
---@param watch moonpost.InboxWatch
function Inboxes:tend(watch)
  while self.watches[watch.database or ""] == watch do
    ---@type boolean, any
    local ok, result = pcall(self.look, self, watch)
    if self.watches[watch.database or ""] ~= watch then
      return
    elseif not ok then
      self:complain(watch, errors.is(result) and result or error(result, 0))
    end
    if self:required(watch.database) and not watch.looked then
      self.pause:wait(RETRY_SECONDS, true)
    elseif not (ok and result) then
      self.pause:wait(math.max(SHORTEST_SECONDS, math.min(LOOK_SECONDS, self.app.inbox.keep / 2)), true)
    end
  end
end

---@param app moonpost.AppSpec
function Inboxes:apply(app)
  local before = self.watches
  self.app, self.watches = app, {}
  for _, name in ipairs { "", table.unpack(app.databases) } do
    local database = name ~= "" and name or nil
    if next(app.consumers) and (self:required(database) or self.needs.has_url(database)) then
      self.watches[name] = before[name] or { database = database }
      if not before[name] then
        self.needs.loop:spawn(function(watch)
          self:tend(watch)
        end, self.watches[name])
      end
    end
  end
  self.pause:notify_all()
end

---A database that is away at the start holds up nothing but the messages that use it, once it has been tried.
---@return boolean
---@return moonpost.Error?
function Inboxes:ready()
  local watch = self.app and self.app.inbox.declared and self.watches[self.app.inbox.database or ""]
  if watch and not watch.looked then
    return not watch.refusal and watch.away == true, watch.refusal
  end
  return true
end

function Inboxes:stop()
  self.watches = {}
  self.pause:notify_all()
end

return Inboxes
