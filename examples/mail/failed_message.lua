-- The table `failed_message`, which follows each failure from `failed` to `success`.

local sql = require("moonpost").sql

local failed_message = {}

function failed_message.create()
  sql.execute(([[
    CREATE TABLE IF NOT EXISTS failed_message (
      ref        varchar(255) PRIMARY KEY,
      message_id text NOT NULL,
      body       %s,
      error      text NOT NULL,
      status     varchar(10) NOT NULL,
      updated_at timestamp NOT NULL DEFAULT current_timestamp
    )]]):format(sql.dialect() == "postgres" and "bytea" or "longblob"))
end

-- A hook may run twice, and `on_recovered` may come without an `on_failed`, so both update or else insert.
local function save(failure, status)
  local update = "UPDATE failed_message SET status = ?, error = ?, updated_at = current_timestamp WHERE ref = ?"
  local reason = failure.error:gsub("\0", " ")
  if sql.execute(update, status, reason, failure.ref) == 0 then
    sql.execute(
      "INSERT INTO failed_message (status, error, ref, message_id, body) VALUES (?, ?, ?, ?, ?)",
      status,
      reason,
      failure.ref,
      failure.id,
      sql.binary(failure.body or "")
    )
  end
end

function failed_message.failed(failure)
  save(failure, "failed")
end

function failed_message.recovered(failure)
  save(failure, "success")
end

return failed_message
