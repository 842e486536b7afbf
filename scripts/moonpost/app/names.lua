-- Finds the name of an app whose app.lua does not load, so that its workers can still be reached.

local guard = require "moonpost.app.guard"
local schema = require "moonpost.app.schema"

local LOAD_SECONDS, MOST_GUESSES = 1, 20

local names = {}

---Stands for each of the app's modules, and for whatever is taken from one.
local inert = {}
local function itself()
  return inert
end
setmetatable(inert, { __index = itself, __call = itself })

---The name that app.lua gives when its modules are left out and its other keys go unchecked.
---@param worker moonpost.Worker One whose generation is not used for anything else.
---@param path string
---@return string?
function names.declared(worker, path)
  local generation = worker.generation
  generation.env.require = itself
  local chunk = generation:compile(path, path)
  if chunk then
    local ok, name = guard.call(generation:scope(LOAD_SECONDS), function()
      return schema.name(chunk().name, "name")
    end)
    return ok and name or nil
  end
end

---Each `name = "..."` in the file's text. These are guesses, which a worker that runs this very file must confirm.
---@param path string
---@return string[]
function names.written(path)
  local file <close> = io.open(path, "rb")
  local found = {}
  for _, name in (file and file:read "a" or ""):gmatch "%f[%w_]name%s*=%s*([\"'])([^\"'\n]*)%1" do
    found[#found + 1] = #found < MOST_GUESSES and pcall(schema.name, name, "") and name or nil
  end
  return found
end

return names
