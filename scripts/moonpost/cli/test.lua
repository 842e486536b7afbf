-- `moonpost test`: busted, run as a task so that specs may wait.

local errors = require "moonpost.errors"

---@type moonpost.Command
return {
  run = function(_, words)
    local found, runner = pcall(require, "busted.runner")
    if not found then
      errors.raise("missing", "busted is not installed for Lua 5.4 (on Debian: apt-get install lua-busted)")
    end
    _G.arg = table.move(words, 1, #words, 1, { [0] = "moonpost test" })
    runner { standalone = false }
    return 0
  end,
}
