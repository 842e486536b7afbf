-- Every statement that the scanner runs on a message table. Each raises when it fails.
--
-- Rows are found by status and due time, never by "after the last one seen", so a transaction that commits late is
-- not skipped. All times come from the database's clock. A statement begins with a comment that names it, for those
-- who read the server's logs and for the test kit.

local Connection = require "moonpost.clients.sql.connection"
local Pool = require "moonpost.clients.sql.pool"
local Transaction = require "moonpost.clients.sql.transaction"
local client = require "moonpost.clients.sql"
local errors = require "moonpost.errors"
local schema = require "moonpost.message.table_schema"

local BATCH_ROWS, BATCH_BYTES = 1000, 4 << 20

-- What stands in [[ ]] is left out for a table without the column `key`.
local STATEMENTS = {
  next = "SELECT {until_due} AS seconds FROM {table} WHERE status = 0 ORDER BY {due} LIMIT 1",
  -- PostgreSQL's statistics know nothing of a sudden backlog, and would have it sort all of that for each batch.
  steer = "SELECT set_config('enable_sort', 'off', true), set_config('jit', 'off', true)",
  lock = "SELECT seq, octet_length(body) AS size, coalesce(octet_length(headers), 0) AS headers_size "
    .. "FROM {table} {by_due} WHERE status = 0 AND {due} <= {now} [[AND {key} IS NULL ]]"
    .. "ORDER BY {due} LIMIT {batch} FOR UPDATE SKIP LOCKED",
  column = "{key_column}",
  form = "{other_form}",
  anykey = "SELECT seq FROM {table} {by_due} WHERE status = 0 AND {due} <= {now} AND {key} IS NOT NULL LIMIT 1",
  keyed = "SELECT seq, octet_length(body) AS size, coalesce(octet_length(headers), 0) AS headers_size "
    .. "FROM {table} WHERE status = 0 AND {due} <= {now} AND {key} IS NOT NULL ORDER BY seq LIMIT {batch}",
  read = "SELECT seq, {text:left(route, 256)} AS route, {text:left(id, 256)} AS id, attempts, "
    .. "[[{text:left({key}, 256)} AS {key}, ]]"
    .. "CASE WHEN octet_length(body) <= ? THEN {text:body} END AS body, {text:left(headers, ?)} AS headers "
    .. "FROM {table} {by_seq} WHERE {listed} ORDER BY seq",
  -- An attempt's outcome counts only for a row that still waits: another scanner may have sent it meanwhile.
  postpone = "UPDATE {table} {by_seq} SET {set_due} = {later} WHERE {listed} AND {waiting}",
  sent = "UPDATE {table} {by_seq} SET status = 1, {set_due} = {now}, error = NULL WHERE {listed}",
  retry = "UPDATE {table} {by_seq} SET {set_due} = {later}, attempts = ?, error = ? WHERE {listed} AND {waiting}",
  failed = "UPDATE {table} {by_seq} SET status = 2, {set_due} = {now}, attempts = ?, error = ? "
    .. "WHERE {listed} AND {waiting}",
  prune = "DELETE FROM {table} WHERE {prunable}",
  listen = "LISTEN {channel}",
}

local PHRASES = {
  postgres = {
    now = "now()",
    later = "now() + make_interval(secs => ?)",
    until_due = "(extract(epoch FROM due_at) - extract(epoch FROM now()))::float8",
    by_due = "",
    by_seq = "",
    key = "key",
    other_form = "SELECT 1 AS found WHERE getdatabaseencoding() = 'SQL_ASCII'",
    key_column = "SELECT 1 AS found FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attname = 'key'",
    -- Spelled so that the planner cannot take the index on status, which a backlog makes the worse way.
    waiting = "status + 0 = 0",
    prunable = "seq = ANY (ARRAY(SELECT seq FROM {table} WHERE status = 1 AND due_at < {later} "
      .. "ORDER BY due_at LIMIT {batch} FOR UPDATE SKIP LOCKED))",
  },
  mysql = {
    now = "now(6)",
    later = "now(6) + INTERVAL round(? * 1000000) MICROSECOND",
    until_due = "timestampdiff(MICROSECOND, now(6), {due}) / 1e6",
    -- A scan of a small table would wait for the locks of applications' open transactions.
    by_due = "FORCE INDEX (due)",
    by_seq = "FORCE INDEX (PRIMARY)",
    key = "`key`",
    other_form = "SHOW COLUMNS FROM {table} LIKE 'due_utc'",
    key_column = "SHOW COLUMNS FROM {table} LIKE 'key'",
    waiting = "status = 0",
    prunable = "status = 1 AND {due} < {later} ORDER BY {due} LIMIT {batch}",
  },
}

local PLAIN_FORM = { due = "due_at", set_due = "due_at", text = "%1" }
local OTHER_FORMS = {
  -- A database of encoding SQL_ASCII holds any bytes, and would refuse a whole result for one text that is not UTF-8.
  postgres = { due = "due_at", set_due = "due_at", text = "convert_to(%1, 'SQL_ASCII')", unchecked = true },
  -- A timestamp ends in 2038. So only the tables of Moonpost 0.1 have one; others have a datetime and its UTC offset.
  mysql = { due = "due_utc", set_due = "utc_offset = 0, due_at", text = "%1" },
}

---Local time repeats an hour each year, and gap locks would hold up applications' inserts. But a server that logs
---statements for its replicas refuses every write without those locks.
---@type moonpost.SqlSetup
local function set_up_mysql(run)
  run "/* moonpost:setup */ SET time_zone = '+00:00'"
  local logs = run("/* moonpost:setup */ SELECT @@log_bin AND @@binlog_format = 'STATEMENT' AS statements").rows[1]
  local level = logs.statements == 1 and "REPEATABLE READ" or "READ COMMITTED"
  run("/* moonpost:setup */ SET SESSION TRANSACTION ISOLATION LEVEL " .. level)
end

---@class moonpost.TableRow
---@field seq integer
---@field route string
---@field id string
---@field body? string Absent if it is over the limit.
---@field headers? string
---@field key? string
---@field attempts integer
---@field unchecked? boolean The database does not know whether its texts are UTF-8.

---@class moonpost.TableStore
---@field name string
---@field dialect moonpost.SqlDialect
---@field has_keys? boolean The table has been seen to have the column `key`.
---@field private pool moonpost.SqlPool
---@field private texts table<string, string>
---@field private form? table Once it is known.
local Store = {}
Store.__index = Store

Store.BATCH_ROWS = BATCH_ROWS
Store.HEADERS_BYTES = 128 << 10

---@param dialect moonpost.SqlDialect
---@param name string
---@param form table
---@return table<string, string> texts
local function spell(dialect, name, form)
  local names, texts = schema.names(dialect, name), {}
  names.batch, names.due, names.set_due = tostring(BATCH_ROWS), form.due, form.set_due
  for purpose, written in pairs(STATEMENTS) do
    local body = written:gsub("{([%l_]+)}", PHRASES[dialect]):gsub("{(later)}", PHRASES[dialect])
    body = body:gsub("{([%l_]+)}", names):gsub("{text:(.-)}", form.text)
    texts[purpose] = ("/* moonpost:%s %s */ %s"):format(purpose, name, body)
  end
  return texts
end

---It has connections of its own, so that busy handlers cannot starve the scanner.
---@param loop moonpost.Loop
---@param target moonpost.SqlTarget Becomes the store's.
---@param name string
---@return moonpost.TableStore
function Store.new(loop, target, name)
  local dialect = target.dialect
  -- A claim bounds its own result.
  target.pool, target.max_result = 2, math.maxinteger
  local pool = Pool.new(loop, target, dialect == "mysql" and set_up_mysql or nil)
  return setmetatable({ name = name, dialect = dialect, pool = pool, texts = spell(dialect, name, PLAIN_FORM) }, Store)
end

---@private
---@param purpose string
---@return string
function Store:text(purpose)
  return (self.texts[purpose]:gsub("%[%[(.-)%]%]", self.has_keys and "%1" or ""))
end

---@private
---@param purpose string
---@param rows { seq: integer }[]
---@param ... any The values that come before the list of rows.
---@return moonpost.SqlStatement
function Store:about(purpose, rows, ...)
  local values, count, seqs = { ... }, select("#", ...), {}
  for index, row in ipairs(rows) do
    seqs[index] = row.seq
  end
  local listed = "seq = ANY (?::bigint[])"
  if self.dialect == "mysql" then
    listed = "seq IN (?" .. (",?"):rep(#seqs - 1) .. ")"
  else
    seqs = { "{" .. table.concat(seqs, ",") .. "}" }
  end
  table.move(seqs, 1, #seqs, count + 1, values)
  return self.pool:statement(self:text(purpose):gsub("{listed}", listed), table.unpack(values, 1, count + #seqs))
end

---Finds out, once, which form the statements must have.
---@private
function Store:survey()
  if not self.form then
    local other = client.run(self.pool, self.pool:statement(self.texts.form)).rows[1]
    self.form = other and OTHER_FORMS[self.dialect] or PLAIN_FORM
    self.texts = spell(self.dialect, self.name, self.form)
  end
end

---@private
---@param rows moonpost.TableRow[]
---@return moonpost.TableRow[] rows
function Store:marked(rows)
  for _, row in ipairs(self.form.unchecked and rows or {}) do
    row.unchecked = true
  end
  return rows
end

---@return number? seconds Until the next row is due, or nil if none waits.
function Store:next_due()
  self:survey()
  local row = client.run(self.pool, self.pool:statement(self.texts.next)).rows[1]
  return row and (row.seconds or 0)
end

---@param rows { seq: integer, size: integer, headers_size: integer }[]
---@param body_limit integer
---@return table[] rows The first ones, as many as make a batch.
local function fitting(rows, body_limit)
  local taken, bytes = {}, 0
  for index, row in ipairs(rows) do
    if bytes < BATCH_BYTES then
      taken[index] = row
      bytes = bytes + (row.size <= body_limit and row.size or 0) + row.headers_size
    end
  end
  return taken
end

---Takes a batch of due rows that have no key, by pushing their due time on.
---@param seconds number
---@param body_limit integer
---@return moonpost.TableRow[]
function Store:claim(seconds, body_limit)
  self:survey()
  -- It is asked each time, since the column may be added while scanners run.
  self.has_keys = self.has_keys or client.run(self.pool, self.pool:statement(self.texts.column)).rows[1] ~= nil
  local transaction <close> = Transaction.new(self.pool)
  transaction:begin()
  if self.dialect == "postgres" then
    transaction:run(self.pool:statement(self.texts.steer))
  end
  local taken = fitting(transaction:run(self.pool:statement(self:text "lock")).rows, body_limit)
  if taken[1] then
    transaction:run(self:about("postpone", taken, seconds))
    taken = transaction:run(self:about("read", taken, body_limit, Store.HEADERS_BYTES + 1)).rows
  end
  transaction:commit()
  return self:marked(taken)
end

---@return boolean due Whether a row with a key is due.
function Store:any_keyed()
  return client.run(self.pool, self.pool:statement(self.texts.anykey)).rows[1] ~= nil
end

---The first due rows that have a key. They are not claimed: hidden for a while, they could be passed by later ones.
---@param body_limit integer
---@return moonpost.TableRow[]
function Store:first_keyed(body_limit)
  local rows = fitting(client.run(self.pool, self.pool:statement(self.texts.keyed)).rows, body_limit)
  local read = rows[1] and self:about("read", rows, body_limit, Store.HEADERS_BYTES + 1)
  return self:marked(read and client.run(self.pool, read).rows or {})
end

---Shows that the scanner's writes would be taken, by making one on no row.
---@return number? seconds As `next_due` gives them.
function Store:rehearse()
  local due = self:next_due()
  self:postpone({ { seq = -1 } } --[[@as any]], 0)
  return due
end

---Gives up a claim without counting an attempt.
---@param rows moonpost.TableRow[]
---@param seconds number
function Store:postpone(rows, seconds)
  client.run(self.pool, self:about("postpone", rows, seconds))
end

---@param rows moonpost.TableRow[]
function Store:sent(rows)
  client.run(self.pool, self:about("sent", rows))
end

---@param rows moonpost.TableRow[]
---@param seconds number
---@param attempts integer
---@param reason string
function Store:retry(rows, seconds, attempts, reason)
  client.run(self.pool, self:about("retry", rows, seconds, attempts, reason))
end

---@param rows moonpost.TableRow[]
---@param attempts integer
---@param reason string
function Store:failed(rows, attempts, reason)
  client.run(self.pool, self:about("failed", rows, attempts, reason))
end

---Deletes a batch of the rows that were sent longer ago than `keep`.
---@param keep number
---@return boolean more
function Store:prune(keep)
  return client.run(self.pool, self.pool:statement(self.texts.prune, -keep)).count >= BATCH_ROWS
end

---@return moonpost.SqlConnection connection For `listen`. It is the caller's to close.
function Store:listener()
  return Connection.new(self.pool.loop, self.pool.target)
end

---Has PostgreSQL tell this connection of each new row.
---@param connection moonpost.SqlConnection
function Store:listen(connection)
  local deadline = self.pool:deadline()
  errors.check(connection:open(deadline))
  errors.check(connection:run(self.pool:statement(self.texts.listen), deadline))
end

---Closes a listener whose server has vanished without a word.
---@param connection moonpost.SqlConnection
function Store:ping(connection)
  connection:run(self.pool:statement(Pool.PING), self.pool:deadline())
end

function Store:close()
  self.pool:close()
end

Store.__close = Store.close

return Store
