-- Loads the Redis-side scripts in `redis/`, each on first use.

local sha1 = require("moonpost.native").sha1

---@class moonpost.Script
---@field source string
---@field sha string

---@param name string
---@return string
local function read(name)
  local file <close> = assert(io.open(assert(package.searchpath("moonpost.ledger.redis." .. name, package.path))))
  return file:read "a"
end

local prelude = read "prelude"

---@type table<string, moonpost.Script>
local scripts = setmetatable({}, {
  __index = function(self, name)
    local source = ("return (function(...) %s end)((function() %s end)())"):format(read(name), prelude)
    self[name] = { source = source, sha = sha1(source) }
    return self[name]
  end,
})

return scripts
