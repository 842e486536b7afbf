-- The in-memory Redis's commands about the connection and the server.

local define = require("moonpost.testing.redis.registry").define
local glob = require "moonpost.testing.redis.glob"
local list = require "moonpost.testing.list"
local reply = require "moonpost.testing.redis.reply"
local text = require "moonpost.text"

local fail, OK = reply.fail, reply.OK

local CONFIG = {
  appendfsync = "always",
  appendonly = "yes",
  databases = "16",
  maxmemory = "0",
  ["maxmemory-policy"] = "noeviction",
  save = "",
}

local SECTIONS = { "server", "memory", "persistence", "replication", "cluster" }
local INFO = {
  server = "# Server\nredis_version:7.0.15\nredis_mode:standalone\n",
  memory = "# Memory\nmaxmemory:$maxmemory\nmaxmemory_policy:noeviction\n",
  persistence = "# Persistence\nloading:$loading\naof_enabled:1\n",
  replication = "# Replication\nrole:$role\nconnected_slaves:0\n",
  cluster = "# Cluster\ncluster_enabled:0\n",
}

define("PING", -1, "reads", function(_, words)
  return words[3] and reply.fail_arity "ping" or words[2] or { ok = "PONG" }
end)

define("ECHO", 2, "reads", function(_, words)
  return words[2]
end)

define("TIME", 1, "reads", function(db)
  local microseconds = db.redis:microseconds()
  return { tostring(microseconds // 1000000), tostring(microseconds % 1000000) }
end)

-- Any password is right, so that an app's own URLs need no change.
define("AUTH", -2, "session", function(_, words)
  return words[4] and fail(reply.SYNTAX) or OK
end)

define("SELECT", 2, "reads", function(db, words, client)
  local index = reply.integer(words[2])
  client.db = index >= 0 and index < 16 and db.redis:database(index) or fail "ERR DB index is out of range"
  return OK
end)

define("CLIENT", -2, "session", function(db, words, client)
  local action = words[2]:upper()
  if action ~= "SETNAME" and action ~= "GETNAME" then
    db.redis:lack("the command CLIENT " .. action)
  elseif #words ~= (action == "SETNAME" and 3 or 2) then
    reply.fail_arity("client|" .. action)
  elseif action == "GETNAME" then
    return client.name or false
  elseif words[3]:find "[^!-~]" then
    fail "ERR Client names cannot contain spaces, newlines or special characters."
  end
  client.name = words[3] ~= "" and words[3] or nil
  return OK
end)

define("ROLE", 1, "session", function(db)
  return db.redis.condition == "replica" and { "slave", "primary", 6379, "connected", 0 } or { "master", 0, {} }
end)

-- There are no replicas, so a wait for some lasts its whole time.
define("WAIT", 3, "session", function(_, words, client)
  local replicas = reply.integer(words[2])
  local milliseconds = reply.integer(words[3], "ERR timeout is not an integer or out of range")
  if milliseconds < 0 then
    fail "ERR timeout is negative"
  end
  return replicas > 0 and client:block(milliseconds / 1000, 0) or 0
end)

-- SUBSCRIBE is lacking, so nobody listens.
define("PUBLISH", 3, "reads", function()
  return 0
end)

define("INFO", -1, "reads", function(db, words)
  local wanted, parts, condition = {}, {}, db.redis.condition
  for index = 2, #words do
    local name = words[index]:lower()
    wanted[INFO[name] and name or "all"] = true
    if not INFO[name] and not list.find({ "all", "default", "everything" }, name) then
      db.redis:lack("the INFO section " .. name)
    end
  end
  for _, name in ipairs(SECTIONS) do
    parts[#parts + 1] = (wanted[name] or wanted.all or #words == 1) and INFO[name] or nil
  end
  local state = { loading = condition == "loading" and 1 or 0, role = condition == "replica" and "slave" or "master" }
  state.maxmemory = db.redis.maxmemory or 0
  return (table.concat(parts, "\n"):gsub("%$(%a+)", state):gsub("\n", "\r\n"))
end)

define("CONFIG", -2, "session", function(db, words)
  if words[2]:upper() ~= "GET" then
    db.redis:lack("the command CONFIG " .. words[2]:upper())
  elseif not words[3] then
    reply.fail_arity "config|get"
  end
  local found = {}
  for index = 3, #words do
    local names = list.filter(text.keys(CONFIG), function(name)
      return glob(words[index]:lower(), name)
    end)
    for _, name in ipairs(names[1] and names or db.redis:lack("the setting " .. words[index])) do
      table.move({ name, CONFIG[name] }, 1, 2, #found + 1, found)
    end
  end
  return found
end)
