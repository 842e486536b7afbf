-- The definitions of a message table and of the inbox, for each database.

local errors = require "moonpost.errors"
local text = require "moonpost.text"

local DEFINITIONS = {
  postgres = {
    [[
CREATE TABLE IF NOT EXISTS {table} (
  seq        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  route      text NOT NULL,
  body       text NOT NULL,
  id         text NOT NULL DEFAULT gen_random_uuid()::text,
  headers    text,                               -- a JSON object
  key        text,                               -- rows of one key are sent in the order of seq
  due_at     timestamptz NOT NULL DEFAULT now(), -- once it is sent, when that was
  status     smallint NOT NULL DEFAULT 0,        -- 0 waiting, 1 sent, 2 failed
  attempts   integer NOT NULL DEFAULT 0,
  error      text,
  created_at timestamptz NOT NULL DEFAULT now()
)]],
    "CREATE INDEX IF NOT EXISTS {index} ON {table} (status, due_at)",
    [[
CREATE OR REPLACE FUNCTION {schema}moonpost_wake() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  PERFORM pg_notify(TG_TABLE_NAME, '');
  RETURN NULL;
END
$$]],
    [[
CREATE OR REPLACE TRIGGER moonpost_wake AFTER INSERT ON {table}
  FOR EACH STATEMENT EXECUTE FUNCTION {schema}moonpost_wake()]],
  },
  mysql = {
    [[
CREATE TABLE IF NOT EXISTS {table} (
  seq        bigint NOT NULL AUTO_INCREMENT PRIMARY KEY,
  route      varchar(255) NOT NULL,
  body       longtext NOT NULL,
  id         varchar(255) NOT NULL DEFAULT (uuid()),
  headers    mediumtext,                                         -- a JSON object
  `key`      varchar(255),                                       -- rows of one key are sent in the order of seq
  due_at     datetime(6) NOT NULL DEFAULT current_timestamp(6),  -- once it is sent, when that was
  status     tinyint NOT NULL DEFAULT 0,                         -- 0 waiting, 1 sent, 2 failed
  attempts   integer NOT NULL DEFAULT 0,
  error      text,
  created_at datetime(6) NOT NULL DEFAULT current_timestamp(6),
  utc_offset integer NOT NULL DEFAULT (timestampdiff(SECOND, utc_timestamp(), now())), -- of due_at
  due_utc    datetime(6) AS (due_at - INTERVAL utc_offset SECOND) STORED,
  INDEX due (status, due_utc)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin]],
  },
}

local INBOX = {
  postgres = {
    [[
CREATE TABLE IF NOT EXISTS {table} (
  identity  text COLLATE "C" NOT NULL,          -- the message's, as in the ref of a failure
  app       text COLLATE "C" NOT NULL,
  consumer  text COLLATE "C" NOT NULL,
  name      text COLLATE "C" NOT NULL,          -- the transaction's
  run       bigint NOT NULL,
  record    bytea,                              -- its result, and what it staged
  kept_from timestamptz NOT NULL DEFAULT now(),
  PRIMARY KEY (identity, app, consumer, name)
)]],
    "CREATE INDEX IF NOT EXISTS {index} ON {table} (app, kept_from)",
  },
  mysql = {
    [[
CREATE TABLE IF NOT EXISTS {table} (
  identity  varbinary(28) NOT NULL,                         -- the message's, as in the ref of a failure
  app       varbinary(100) NOT NULL,
  consumer  varbinary(100) NOT NULL,
  name      varbinary(100) NOT NULL,                        -- the transaction's
  run       bigint NOT NULL,
  record    longblob,                                       -- its result, and what it staged
  kept_from datetime(6) NOT NULL DEFAULT (utc_timestamp(6)),
  PRIMARY KEY (identity, app, consumer, name),
  INDEX due (app, kept_from)
) ENGINE = InnoDB]],
  },
}

local schema = {}

schema.DEFAULT_TABLE = "moonpost_messages"

---The ways in which a table's name appears in SQL. On PostgreSQL it means what it would mean without quotes.
---@param dialect moonpost.SqlDialect
---@param name string "table" or "schema.table".
---@return table<string, string> names `table`, `schema` with its dot, `index` and `channel`.
function schema.names(dialect, name)
  local folded = dialect == "postgres" and name:lower() or name
  local space, own = folded:match "^([%a_][%w_]*)%.([%a_][%w_]*)$"
  own = own or folded:match "^[%a_][%w_]*$"
  if not own or #own > 63 or #(space or "") > 63 then
    errors.raise("invalid", "%s is not a table's name (use up to 63 letters, digits and _)", text.quote(name))
  end
  local quoted = dialect == "postgres" and '"%s"' or "`%s`"
  local prefix = space and quoted:format(space) .. "." or ""
  return {
    table = prefix .. quoted:format(own),
    schema = prefix,
    index = quoted:format(own:sub(-58) .. "_due"),
    channel = quoted:format(own),
  }
end

---@param dialect moonpost.SqlDialect
---@param name string
---@param inbox? boolean It is an inbox, not a message table.
---@return string[] statements They leave a table that exists as it is.
function schema.statements(dialect, name, inbox)
  local names, statements = schema.names(dialect, name), {}
  for index, definition in ipairs((inbox and INBOX or DEFINITIONS)[dialect]) do
    statements[index] = definition:gsub("{(%l+)}", names)
  end
  return statements
end

return schema
