-- The stubs for HTTP, mail and SQL that the apps of one world share, and the check that no I/O went without one.

local errors = require "moonpost.errors"

local NAMES, MOST_SHOWN = { "http", "mail", "sql" }, 5

---@class moonpost.testing.Stubs
---@field bindings { http: moonpost.testing.Http, mail: moonpost.testing.Mail, sql: moonpost.testing.Sql }
---@field collector? moonpost.testing.Collector
---@field private world moonpost.testing.World
---@field private reported table<string, integer>
local Stubs = {}
Stubs.__index = Stubs

---@param world moonpost.testing.World
---@param real? moonpost.testing.RealOptions A real database in place of the stubs for SQL.
---@return moonpost.testing.Stubs
function Stubs.new(world, real)
  local bindings = { sql = real and require("moonpost.testing.sql.real").new(world, real) } ---@type table
  for _, name in ipairs(NAMES) do
    bindings[name] = bindings[name] or require("moonpost.testing." .. name).new(world)
  end
  return setmetatable({ world = world, bindings = bindings, reported = {} }, Stubs)
end

---Raises for what has had no stub, or was lacking in a server, since the last call.
function Stubs:verify()
  local lines, seen = {}, {}
  local function collect(name, prefix, descriptions)
    for index = (self.reported[name] or 0) + 1, #descriptions do
      local line = prefix .. descriptions[index]
      lines[#lines + 1], seen[line] = not seen[line] and #lines < MOST_SHOWN and line or nil, true
    end
    self.reported[name] = #descriptions
  end
  for _, name in ipairs(NAMES) do
    collect(name, "no stub for ", self.bindings[name]:unstubbed())
  end
  collect("servers", "", self.world.lacking)
  if lines[1] then
    errors.raise("unstubbed", "%s", table.concat(lines, "\n"))
  end
end

return Stubs
