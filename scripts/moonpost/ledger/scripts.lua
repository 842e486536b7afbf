-- Loads the Redis-side scripts in `redis/`, each on first use. `moonpost run` asks for all at its start.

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

---@param name string
---@param argument string
---@return string expression That runs the file with the argument.
local function call(name, argument)
  return ("(function(...) %s end)(%s)"):format(read(name), argument)
end

local prelude = call("prelude", call("prelude_calls", ""))

---@type table<string, moonpost.Script>
local scripts = setmetatable({}, {
  __index = function(self, name)
    local further = (name:find "^outbox_" or name == "counts") and "prelude_bundles"
      or name:find "^waits_" and "prelude_waits"
    local ledger = further and call(further, prelude) or prelude
    local source = ("local ledger = %s return ledger.flush(%s)"):format(ledger, call(name, "ledger"))
    self[name] = { source = source, sha = sha1(source) }
    return self[name]
  end,
})

return scripts
