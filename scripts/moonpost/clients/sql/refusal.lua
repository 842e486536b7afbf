-- Turns a server's refusal into an error, with a `kind` that means the same on every database.

local errors = require "moonpost.errors"
local text = require "moonpost.text"

---@alias moonpost.SqlKind "duplicate"|"foreign_key"|"not_null"|"check"|"deadlock"|"serialization"|"lock_timeout"|"read_only"|"missing_table"|"denied"|"syntax"|"other"

-- PostgreSQL's states, and MySQL's numbers. MySQL's own states are too coarse: all four constraints give 23000.
local CODES = {
  duplicate = { "23505", 1022, 1062, 1586 },
  foreign_key = { "23503", 1216, 1217, 1451, 1452 },
  not_null = { "23502", 1048, 1364 },
  check = { "23514", 3819, 4025 },
  deadlock = { "40P01", 1213 },
  serialization = { "40001", 1020 },
  lock_timeout = { "55P03", 1205, 3572 },
  read_only = { "25006", 1792, 1836 },
  missing_table = { "42P01", 1146 },
  denied = { "42501", 1044, 1142, 1143, 1227 },
  syntax = { "42601", 1064 },
}
-- "The server is running with the ... option", of which `--read-only` is one.
local OPTION_PREVENTS = 1290

local CAST = "PostgreSQL cannot tell a value's type in this place: write a cast, as in ?::text or ?::bigint"
local COLLATE = "write COLLATE and the column's collation after the value, or add collation=NAME to the URL"
local ADVICE =
  { ["42P18"] = CAST, ["42P08"] = CAST, ["42725"] = CAST, [1267] = COLLATE, [1270] = COLLATE, [1271] = COLLATE }

local KINDS = {}
for kind, codes in pairs(CODES) do
  for _, code in ipairs(codes) do
    KINDS[code] = kind
  end
end

---@param reason string
---@param sqlstate string
---@param errno? integer
---@return moonpost.Error
return function(reason, sqlstate, errno)
  errno = errno ~= 0 and errno or nil
  local code = errno or sqlstate
  local kind = KINDS[code] or code == OPTION_PREVENTS and reason:find "read.only" and "read_only" or "other"
  local message = "sql: " .. text.clip(reason, 1000) .. (ADVICE[code] and (" (%s)"):format(ADVICE[code]) or "")
  return errors.new("refused", message, { reason = reason, sqlstate = sqlstate, errno = errno, kind = kind })
end
