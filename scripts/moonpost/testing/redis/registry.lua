-- The commands of the in-memory Redis by name, as the files beside this one define them.

---@alias moonpost.testing.Run fun(db: moonpost.testing.Keyspace, words: string[], client: moonpost.testing.RedisClient): any

---@class moonpost.testing.Command
---@field name string In lower case.
---@field arity integer As in Redis: the number of words with the name, and negative for "at least".
---@field writes boolean
---@field grows boolean It is refused when memory is full.
---@field scriptable boolean
---@field run moonpost.testing.Run

local registry = {}

---By the name in lower and in upper case.
---@type table<string, moonpost.testing.Command>
registry.commands = {}

---@param name string
---@param arity integer
---@param effect "reads"|"writes"|"grows"|"blocks"|"session" The last two are not for scripts.
---@param run moonpost.testing.Run
function registry.define(name, arity, effect, run)
  local command = {
    name = name:lower(),
    arity = arity,
    writes = effect ~= "reads" and effect ~= "session",
    grows = effect == "grows",
    scriptable = effect ~= "session" and effect ~= "blocks",
    run = run,
  }
  registry.commands[name], registry.commands[command.name] = command, command
end

return registry
