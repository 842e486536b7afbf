-- The inbox: a table with one row for each `msg:transaction` that has committed. This file writes and reads those rows.
--
-- A statement begins with a comment that names it, for those who read the server's logs and for the test kit.

local Envelope = require "moonpost.message.envelope"
local client = require "moonpost.clients.sql"
local errors = require "moonpost.errors"
local hex = require("moonpost.native").hex
local schema = require "moonpost.message.table_schema"
local statement = require "moonpost.clients.sql.statement"
local text = require "moonpost.text"

local FORMAT, STEP_ROWS, STEP_BYTES = 1, 500, 4 << 20

local STATEMENTS = {
  -- It waits for a transaction that has inserted the same key and is still open.
  enter = "{insert} INTO {table} (identity, app, consumer, name, run) VALUES {rows}{or_skip}",
  read = "SELECT identity, record FROM {table} WHERE {keys} AND run <> ?{latest}",
  write = "UPDATE {table} {by_key} SET record = CASE identity{cases} END WHERE {keys}",
  find = "{find}",
  expired = "SELECT identity, consumer, name FROM {table} WHERE app = ? AND kept_from < {ago} "
    .. "ORDER BY kept_from LIMIT "
    .. STEP_ROWS,
  delete = "{delete} WHERE {keys}",
  renew = "UPDATE {table} {by_key} SET kept_from = {now} WHERE {keys}",
}

local PHRASES = {
  postgres = {
    insert = "INSERT",
    or_skip = " ON CONFLICT DO NOTHING",
    latest = "",
    by_key = "",
    delete = "DELETE FROM {table}",
    -- Asked so, a table that is missing leaves no error in the server's log.
    find = "SELECT to_regclass('{table}') IS NOT NULL AS found",
    now = "now()",
    ago = "now() - make_interval(secs => ?)",
  },
  mysql = {
    insert = "INSERT IGNORE",
    or_skip = "",
    latest = " LOCK IN SHARE MODE",
    -- A scan of a small table would lock the rows of other messages.
    by_key = "FORCE INDEX (PRIMARY)",
    delete = "DELETE {table} FROM {table} FORCE INDEX (PRIMARY)",
    find = "SELECT count(*) = 0 AS found FROM {table} WHERE false",
    now = "utc_timestamp(6)",
    ago = "utc_timestamp(6) - INTERVAL round(? * 1000000) MICROSECOND",
  },
}

---What a row keeps of its transaction.
---@class moonpost.InboxRecord
---@field result string As JSON.
---@field staged? moonpost.Staged

---Rows of one consumer and one name.
---@class moonpost.InboxKeys
---@field consumer string
---@field name string
---@field [integer] string Digests.

---@class moonpost.Inbox
---@field pool moonpost.SqlPool
---@field name string The table's.
---@field private app string
---@field private texts table<string, string>
---@field private enter_one string
local Inbox = {}
Inbox.__index = Inbox

Inbox.STEP_ROWS = STEP_ROWS

---@param record moonpost.InboxRecord
---@return string
local function encode(record)
  local staged = record.staged or { sends = {}, writes = {} }
  local parts = { string.pack(">Bs4I4I4", FORMAT, record.result, #staged.sends, #staged.writes) }
  for _, envelope in ipairs(staged.sends) do
    parts[#parts + 1] = string.pack(">dds4", envelope.delay or -1, envelope.due_at or -1, Envelope.write(envelope))
  end
  for _, words in ipairs(staged.writes) do
    parts[#parts + 1] = string.pack(">I4" .. ("s4"):rep(#words), #words, table.unpack(words))
  end
  return table.concat(parts)
end

---@param stored string
---@return moonpost.InboxRecord
local function decode(stored)
  local format, result, sends, writes, at = string.unpack(">Bs4I4I4", stored)
  local staged = { sends = {}, writes = {}, bytes = #stored }
  assert(format == FORMAT)
  for index = 1, sends do
    local delay, due_at, record
    delay, due_at, record, at = string.unpack(">dds4", stored, at)
    local envelope = assert(Envelope.read(record))
    envelope.delay, envelope.due_at = delay >= 0 and delay or nil, due_at >= 0 and due_at or nil
    staged.sends[index] = envelope
  end
  for index = 1, writes do
    local words, count = {}, string.unpack(">I4", stored, at)
    at = at + 4
    for place = 1, count do
      words[place], at = string.unpack(">s4", stored, at)
    end
    staged.writes[index] = words
  end
  return { result = result, staged = sends + writes > 0 and staged or nil }
end

---@param pool moonpost.SqlPool
---@param app_name string
---@param name string
---@return moonpost.Inbox
function Inbox.new(pool, app_name, name)
  local dialect, texts = pool.target.dialect, {}
  local names = schema.names(dialect, name)
  names.keys = "identity IN (?) AND app = ? AND consumer = ? AND name = ?"
  for purpose, written in pairs(STATEMENTS) do
    local body = written:gsub("{([%l_]+)}", PHRASES[dialect]):gsub("{(%l+)}", names)
    texts[purpose] = ("/* moonpost:inbox %s */ %s"):format(purpose, body)
  end
  -- The usual case needs no list, so its text is translated only once.
  local enter_one = texts.enter:gsub("{rows}", "(?, ?, ?, ?, ?)")
  texts.enter = texts.enter:gsub("{rows}", "?")
  return setmetatable({ pool = pool, app = app_name, name = name, texts = texts, enter_one = enter_one }, Inbox)
end

---@param digests string[]
---@param first integer
---@param last integer
---@return string[]
local function identities(digests, first, last)
  local found = {}
  for index = first, math.min(last, #digests) do
    found[#found + 1] = hex(digests[index])
  end
  return found
end

---Inserts the rows that are not there.
---@param open moonpost.SqlTransaction
---@param keys moonpost.InboxKeys Sorted, so that two lists cannot deadlock.
---@param run integer Marks the rows as this transaction's.
---@return table<string, moonpost.InboxRecord> earlier What the other rows hold, by digest.
function Inbox:enter(open, keys, run)
  local pool, app, consumer, name, earlier = self.pool, self.app, keys.consumer, keys.name, {}
  for first = 1, #keys, STEP_ROWS do
    local listed, rows = identities(keys, first, first + STEP_ROWS - 1), {}
    for index, identity in ipairs(listed) do
      rows[index] = { identity, app, consumer, name, run }
    end
    local insert = rows[2] and pool:statement(self.texts.enter, rows)
      or pool:statement(self.enter_one, table.unpack(rows[1]))
    local skipped = #rows - open:run(insert).count
    if skipped > 0 then
      local read = pool:statement(self.texts.read, listed, app, consumer, name, run)
      read.limit = math.maxinteger
      local found = open:run(read).rows
      if #found < skipped then
        error(
          errors.new("refused", "sql: a row of the inbox was pruned while it was read", { kind = "serialization" }),
          0
        )
      end
      for _, row in ipairs(found) do
        local sound, record = pcall(decode, row.record)
        if row.record and not sound then
          errors.raise("invalid", "the row of %s for transaction %s is corrupt", self.name, text.quote(name))
        end
        earlier[text.unhex(row.identity)] = row.record and record or { result = "null" }
      end
    end
  end
  return earlier
end

---Gives rows that this transaction has inserted their records. One with nothing to keep costs no statement.
---@param open moonpost.SqlTransaction
---@param keys moonpost.InboxKeys
---@param records moonpost.InboxRecord[] For each key.
function Inbox:write(open, keys, records)
  local listed, values, bytes = {}, {}, 0
  for index, record in ipairs(records) do
    if record.staged or record.result ~= "null" then
      local identity, stored = hex(keys[index]), encode(record)
      listed[#listed + 1], bytes = identity, bytes + #stored
      table.move({ identity, statement.binary(stored) }, 1, 2, #values + 1, values)
    end
    if listed[1] and (index == #records or #listed == STEP_ROWS or bytes > STEP_BYTES) then
      table.move({ listed, self.app, keys.consumer, keys.name }, 1, 4, #values + 1, values)
      local written = self.texts.write:gsub("{cases}", (" WHEN ? THEN ?"):rep(#listed))
      open:run(self.pool:statement(written, table.unpack(values)))
      listed, values, bytes = {}, {}, 0
    end
  end
end

---Raises if the database cannot say.
---@return boolean
function Inbox:exists()
  ---@type boolean, any
  local ok, result = pcall(client.run, self.pool, self.pool:statement(self.texts.find))
  if not ok and result.kind ~= "missing_table" then
    error(result, 0)
  end
  return ok and (result.rows[1].found == true or result.rows[1].found == 1)
end

---@param database? string
---@return string words That say that the table is missing, and how to make it.
function Inbox:absence(database)
  local words = "%s has no table %s, which msg:transaction needs (create it with `moonpost schema --inbox --apply%s`)"
  return words:format(self.pool.target.label, self.name, database and " --database " .. database or "")
end

---The oldest rows that have been kept for this long, up to STEP_ROWS.
---@param keep number
---@return moonpost.InboxKeys[] groups
---@return integer count
function Inbox:expired(keep)
  local rows, groups, by_name =
    client.run(self.pool, self.pool:statement(self.texts.expired, self.app, keep)).rows, {}, {}
  for _, row in ipairs(rows) do
    local both = row.consumer .. " " .. row.name
    if not by_name[both] then
      by_name[both] = { consumer = row.consumer, name = row.name }
      groups[#groups + 1] = by_name[both]
    end
    table.insert(by_name[both], text.unhex(row.identity))
  end
  return groups, #rows
end

---@param change "delete"|"renew" A row that is renewed is kept for as long again.
---@param keys moonpost.InboxKeys
function Inbox:change(change, keys)
  if keys[1] then
    local listed = identities(keys, 1, #keys)
    client.run(self.pool, self.pool:statement(self.texts[change], listed, self.app, keys.consumer, keys.name))
  end
end

return Inbox
