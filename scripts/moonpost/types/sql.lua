---@meta
-- The contract of `host.sql`: one driver for each kind of database that the program was built with.

---@alias moonpost.SqlDialect "postgres"|"mysql"

---@class moonpost.Host
---@field sql moonpost.SqlBinding

---@class moonpost.SqlBinding
---@field postgres? moonpost.SqlDriver
---@field mysql? moonpost.SqlDriver
---@field url? fun(database: string?): string The test kit's stand-in for a URL that is not set.

---@class moonpost.SqlDriver
---@field connect fun(id: integer, settings: table<string, string>): moonpost.SqlSocket Settings have libpq's names.

---A row maps column names to integers, floats, booleans and strings. A NULL column is absent.
---@alias moonpost.SqlRow table<string, any>

---@class moonpost.SqlResult
---@field rows moonpost.SqlRow[]
---@field count integer Rows matched or returned.
---@field insert_id? integer The first value that MySQL generated.
---@field in_transaction boolean

---Runs one statement at a time. `values` has its length in `n`, and holds nil, booleans, numbers, strings and
---`{ bytes = }`. `limit` bounds the result in bytes. `written` is the statement before its placeholders were
---translated, which only the test kit reads. Closing the socket while a statement runs asks the server to stop it.
---
---`next` returns one event, or nothing when dry:
---  "open"                      the login is done
---  "result", result            the statement is done
---  "error", text, state, errno the server refused the statement; errno is MySQL's number, and else 0
---  "notice"                    at least one NOTIFY has come
---  "limit"                     the result is too large; the last event
---  "closed", reason            the last event
---@class moonpost.SqlSocket: moonpost.Closable
---@field send fun(self: moonpost.SqlSocket, text: string, values: table, limit: integer, written: string)
---@field next fun(self: moonpost.SqlSocket): string?, any, any, any
