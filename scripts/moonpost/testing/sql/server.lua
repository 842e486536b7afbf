-- Finds the database server for the specs that ask for a real one.

local errors = require "moonpost.errors"

local server = {}

---Starts a private server that lasts for the run, and gives its URL. `moonpost test` sets this.
---@type (fun(): string)?
server.private = nil

---MOONPOST_SQL_URL is never used, since it may well name a database that matters.
---@param host moonpost.Host
---@return string url
function server.url(host)
  local url = host.getenv "MOONPOST_TEST_SQL_URL"
  if (url or "") == "" and not server.private then
    errors.raise("missing", "there is no database for this spec (run `moonpost test`, or set MOONPOST_TEST_SQL_URL)")
  end
  return (url or "") ~= "" and url --[[@as string]] or server.private()
end

return server
