-- The in-memory Redis's EVAL, EVALSHA and SCRIPT: what a script may use, and how values pass in and out.

local define = require("moonpost.testing.redis.registry").define
local dialect = require "moonpost.testing.redis.dialect"
local reply = require "moonpost.testing.redis.reply"
local sha1 = require("moonpost.native").sha1

local fail = reply.fail

---Scripts never overlap, so all servers share one environment and one compiled copy of each script.
local globals = dialect.library()
---@type table<string, { sha: string, run: function }>
local compiled = {}
---The scripts whose first line says that they write. They are admitted as a write is, before they run.
---@type table<string, true>
local writers = {}
---@type moonpost.testing.RedisClient
local caller

---@param value any A reply.
---@return any
local function to_script(value)
  if type(value) == "number" then
    return value + 0.0
  elseif type(value) ~= "table" then
    return value
  elseif value.ok or value.err then
    return { ok = value.ok, err = value.err }
  end
  local items = {}
  for index = 1, #value do
    local item = value[index]
    items[index] = type(item) == "string" and item or to_script(item)
  end
  return items
end

---@param value any
---@return any reply
local function from_script(value)
  local kind = type(value)
  if kind == "string" then
    return value
  elseif kind == "number" then
    return math.tointeger(value < 0 and math.ceil(value) or math.floor(value)) or math.mininteger
  elseif kind ~= "table" then
    return value == true and 1
  elseif type(value.err) == "string" then
    return { err = value.err }
  elseif type(value.ok) == "string" then
    return { ok = value.ok }
  end
  local items = {}
  for index, item in ipairs(value) do
    items[index] = from_script(item)
  end
  return items
end

---@param ... any
---@return any
local function protected_call(...)
  local words, count = { ... }, select("#", ...)
  if count == 0 then
    return { err = "ERR Please specify at least one argument for this redis lib call" }
  end
  for index = 1, count do
    local kind = type(words[index])
    if kind == "number" then
      words[index] = reply.double(words[index])
    elseif kind ~= "string" then
      return { err = "ERR Lua redis lib command arguments must be strings or integers" }
    end
  end
  return to_script(caller:execute(words))
end

globals.redis =
  { pcall = protected_call, sha1hex = sha1, LOG_DEBUG = 0, LOG_VERBOSE = 1, LOG_NOTICE = 2, LOG_WARNING = 3 }

function globals.redis.call(...)
  local result = protected_call(...)
  if type(result) == "table" and result.err then
    error(result)
  end
  return result
end

function globals.redis.error_reply(words)
  words = words:gsub("^%-", "")
  return { err = words:find " " and words or "ERR " .. words }
end

function globals.redis.status_reply(words)
  return { ok = words }
end

function globals.redis.log() end

function globals.redis.replicate_commands()
  return true
end

---Redis's `pcall` gives the text of an error reply, not its table.
local function unwrap(ok, first, ...)
  return ok, not ok and type(first) == "table" and first.err or first, ...
end

function globals.pcall(...)
  return unwrap(pcall(...))
end

---What Redis offers and the kit does not, as whole libraries and as their members.
local LACKING = {
  [globals] = "bit cjson cmsgpack struct coroutine collectgarbage gcinfo load loadstring",
  [globals.redis] = "acl_check_cmd breakpoint debug set_repl setresp REDIS_VERSION REDIS_VERSION_NUM",
  [globals.math] = "atan2 cosh deg frexp ldexp log10 mod rad random randomseed sinh tanh",
  [globals.string] = "dump gfind",
  [globals.table] = "foreach foreachi maxn setn",
}
for library, names in pairs(LACKING) do
  setmetatable(library, {
    __index = function(_, name)
      if (" " .. names .. " "):find(" " .. tostring(name) .. " ", 1, true) then
        caller.redis:lack(name .. " in scripts")
      elseif library == globals then
        error(("Script attempted to access nonexistent global variable '%s'"):format(name), 2)
      end
    end,
  })
end

local environment = setmetatable({}, {
  __index = globals,
  __newindex = function()
    error("Attempt to modify a readonly table", 2)
  end,
})
globals._G = environment

---@param redis moonpost.testing.Redis
---@param source string
---@return string sha
local function load_script(redis, source)
  local script = compiled[source]
  if not script then
    local flags, body = source:match "^#!lua([^\n]*)(\n.*)$"
    if source:find "^#!" and flags ~= "" and flags ~= " flags=no-writes" then
      redis:lack("scripts that begin with " .. source:match "[^\n]*")
    end
    local run, reason = dialect.compile(body or source, environment)
    writers[sha1(source)] = flags == "" or nil
    script = { sha = sha1(source), run = run or fail("ERR Error compiling script (new function): %s", reason) }
    compiled[source] = script
  end
  redis.scripts[script.sha] = script.run
  return script.sha
end

---@param raised any
---@return { text: string, line: integer }
local function locate(raised)
  local level, frame = 2, debug.getinfo(2, "Sl")
  while frame and frame.source ~= "@user_script" do
    level = level + 1
    frame = debug.getinfo(level, "Sl")
  end
  return {
    text = type(raised) == "table" and raised.err or "ERR " .. tostring(raised),
    line = frame and frame.currentline or 0,
  }
end

---@param client moonpost.testing.RedisClient
---@param words string[]
---@param sha? string Absent when the words hold the source.
---@return any reply
local function evaluate(client, words, sha)
  local keys = reply.integer(words[3])
  if keys > #words - 3 then
    fail "ERR Number of keys can't be greater than number of args"
  elseif keys < 0 then
    fail "ERR Number of keys can't be negative"
  end
  sha = sha or load_script(client.redis, words[2])
  local run = client.redis.scripts[sha] or fail "NOSCRIPT No matching script. Please use EVAL."
  if writers[sha] then
    client:admit { name = "eval", writes = true, grows = true }
  end
  globals.KEYS, globals.ARGV = table.move(words, 4, 3 + keys, 1, {}), table.move(words, 4 + keys, #words, 1, {})
  local db = client.db
  caller, client.script = client, { wrote = false, first_key = globals.KEYS[1] or "" }
  local ok, result = xpcall(run, locate)
  client.script, client.db = nil, db
  if not ok then
    fail("%s script: %s, on @user_script:%d.", result.text, sha, result.line)
  end
  return from_script(result)
end

define("EVAL", -3, "session", function(_, words, client)
  return evaluate(client, words)
end)

define("EVALSHA", -3, "session", function(_, words, client)
  return evaluate(client, words, words[2]:lower())
end)

define("SCRIPT", -2, "session", function(db, words)
  local redis, action = db.redis, words[2]:upper()
  if action == "LOAD" then
    return #words == 3 and load_script(redis, words[3]) or reply.fail_arity "script|load"
  elseif action == "FLUSH" then
    redis.scripts = {}
    return reply.OK
  elseif action ~= "EXISTS" then
    redis:lack("the command SCRIPT " .. action)
  end
  local found = {}
  for index = 3, #words do
    found[index - 2] = redis.scripts[words[index]:lower()] and 1 or 0
  end
  return found[1] and found or reply.fail_arity "script|exists"
end)
