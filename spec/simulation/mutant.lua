-- Runs a function over a second copy of Moonpost's modules, in which some source text has been replaced.

local sha1 = require("moonpost.native").sha1

local KEPT = { ["moonpost.native"] = true, ["moonpost.host"] = true }
local WORKLOADS = { ["spec.simulation.shop"] = true, ["spec.simulation.desk"] = true, ["spec.simulation.saga"] = true }

local function is_ours(name)
  return (name:find "^moonpost%f[.\0]" or WORKLOADS[name]) and not KEPT[name]
end

local function replace(source, patch)
  local from, to = source:find(patch[2], 1, true)
  assert(from, ("%s no longer has the text to patch: %s"):format(patch[1], patch[2]))
  assert(not source:find(patch[2], to + 1, true), ("%s has the text to patch twice: %s"):format(patch[1], patch[2]))
  return source:sub(1, from - 1) .. patch[3] .. source:sub(to + 1)
end

local function unload()
  local unloaded = {}
  for name, module in pairs(package.loaded) do
    if is_ours(name) then
      unloaded[name], package.loaded[name] = module, nil
    end
  end
  return unloaded
end

-- Each patch is { module, old text, new text }. A module in `ledger.redis` is one of the scripts that Redis runs.
return function(patches, fn)
  local originals, sources = unload(), {}
  local _ <close> = setmetatable({}, {
    __close = function()
      unload()
      for name in pairs(sources) do
        package.preload[name] = nil
      end
      for name, module in pairs(originals) do
        package.loaded[name] = module
      end
    end,
  })
  for _, patch in ipairs(patches) do
    local name, script = "moonpost." .. patch[1], patch[1]:match "^ledger%.redis%.(.*)$"
    if script then
      script = require("moonpost.ledger.scripts")[script]
      script.source = replace(script.source, patch)
      script.sha = sha1(script.source)
    else
      local path = assert(package.searchpath(name, package.path))
      local file <close> = assert(io.open(path))
      sources[name] = replace(sources[name] or file:read "a", patch)
      package.preload[name] = assert(load(sources[name], "@" .. path))
    end
  end
  return fn()
end
