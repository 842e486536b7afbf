-- Finds out what an error reply is about: the server's state, the size of the command, or the command itself.
--
-- The first word of an error reply is the server's own, unless a script ran: a script can reply with any words. Where
-- that leaves doubt, we ask the server with a script that does nothing.

local errors = require "moonpost.errors"
local sha1 = require("moonpost.native").sha1

local ASK_SECONDS, MIB = 5, 1024 * 1024

-- A command that needs less than this share of `maxmemory` is refused only by a Redis that is as good as full.
local LARGE_SHARE = 0.1

-- Redis admits a script with such a first line as it would any read or any write, before it runs it.
local READS, WRITES = "#!lua flags=no-writes\nreturn 1", "#!lua\nreturn 1"

-- The states in which a server refuses a command, which has then changed nothing; and the script that meets each.
local STATES = {
  ASK = READS,
  BUSY = READS,
  CLUSTERDOWN = READS,
  LOADING = READS,
  MASTERDOWN = READS,
  MOVED = READS,
  TRYAGAIN = READS,
  MISCONF = WRITES,
  NOREPLICAS = WRITES,
  OOM = WRITES,
  READONLY = WRITES,
}

local refusals = {}

---@param err moonpost.Error? An error whose words are the server's own.
---@return string? state Such as "LOADING".
function refusals.state(err)
  local word = err and err.code == "redis" and err.message:match "^(%u+) "
  return STATES[word] and word or nil
end

---@param connection moonpost.RedisConnection
---@param script string
---@param keys (string|number)[]
---@return moonpost.Error? refusal
local function probe(connection, script, keys)
  connection:post { "SCRIPT", "LOAD", script }
  return select(2, connection:call(table.move(keys, 1, #keys, 4, { "EVALSHA", sha1(script), #keys }), ASK_SECONDS))
end

---Checks the error of a user's script that reads like a state of the server.
---@param connection moonpost.RedisConnection
---@param keys string[] The script's.
---@param err moonpost.Error
---@return moonpost.Error? refusal The server's own, if it is in that state.
function refusals.confirm(connection, keys, err)
  local state = refusals.state(err)
  local refusal = probe(connection, STATES[state], keys)
  return refusal and (refusal.code ~= "redis" or refusals.state(refusal) == state) and refusal or nil
end

---@param connection moonpost.RedisConnection
---@return integer maxmemory 0 if there is none, or Redis does not tell.
local function maxmemory(connection)
  local info = connection:call({ "INFO", "memory" }, ASK_SECONDS)
  return math.tointeger(tonumber((info or ""):match "\nmaxmemory:(%d+)")) or 0
end

---@param command (string|number)[]
---@return integer bytes
local function size_of(command)
  local bytes = 0
  for _, word in ipairs(command) do
    bytes = bytes + #tostring(word)
  end
  return bytes
end

---@param connection moonpost.RedisConnection
---@param bytes integer
---@param limit? integer Its `maxmemory`, if it lacks the memory. Otherwise it hangs up.
---@return moonpost.Error
local function too_large(connection, bytes, limit)
  local now = limit and limit > 0 and (", now %d MiB"):format(limit // MIB) or ""
  local cause = limit and ("has no room for it (raise `maxmemory`%s)"):format(now)
    or "hangs up on it (raise `proto-max-bulk-len`, `client-query-buffer-limit` or `maxmemory-clients`)"
  local message = "a command of %.1f MiB is too large for Redis at %s, which %s"
  return errors.new("too_large", message:format(bytes / MIB, connection.label, cause))
end

---Spares an upload that cannot succeed, and that would make Redis refuse everyone's writes while it holds it.
---@param shared moonpost.RedisConnection
---@param command (string|number)[]
---@return moonpost.Error? too_large
function refusals.foresee(shared, command)
  local bytes, limit = size_of(command), maxmemory(shared)
  return limit > 0 and bytes >= limit and not probe(shared, WRITES, {}) and too_large(shared, bytes, limit) or nil
end

---Judges a large command that has failed on a connection of its own. A server's state may just have changed, so the
---caller should see this several times in a row before it believes it.
---@param shared moonpost.RedisConnection The same server's shared connection, which was open before the command.
---@param command (string|number)[]
---@param err moonpost.Error
---@return moonpost.Error? too_large If the server takes a small command in its place.
function refusals.suspect_size(shared, command, err)
  local bytes = size_of(command)
  if refusals.state(err) == "OOM" then
    local limit = maxmemory(shared)
    return bytes >= LARGE_SHARE * limit and not probe(shared, WRITES, {}) and too_large(shared, bytes, limit) or nil
  elseif err.hung_up or (err.code == "redis" and err.message:find "^ERR Protocol error") then
    return not probe(shared, READS, {}) and too_large(shared, bytes) or nil
  end
end

return refusals
