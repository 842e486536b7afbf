-- Fails for a `require` that goes against the direction of the layers. Its arguments are the files to look at.

-- From the bottom up. A module may require its own layer and those below it; the longest matching name counts.
local LAYERS = {
  { "duration", "errors", "host", "ids", "log", "native", "text", "trace_context", "types", "timers.cron" },
  { "async" },
  { "clients" },
  { "message" },
  { "ledger" },
  { "app" },
  { "timers" },
  { "roles" },
  { "worker" },
  { "operations" },
  { "api" },
  { "init" },
  { "admin" },
  { "webhooks" },
  { "testing" },
  { "simulation", "template" },
  { "cli" },
}

local heights = {}
for height, names in ipairs(LAYERS) do
  for _, name in ipairs(names) do
    heights[name] = height
  end
end

local function height_of(module)
  return heights[module:match "^[^.]+%.[^.]+" or ""] or heights[module:match "^[^.]+"]
end

local function fault(from, to)
  local own_role, other_role = from:match "^roles%.([^.]+)", to:match "^roles%.([^.]+)"
  if not (height_of(from) and height_of(to)) then
    return "one of them is in no layer (add it to .ci/layers.lua)"
  elseif height_of(to) > height_of(from) then
    return "that layer is above this one (have the caller pass in what is needed)"
  elseif own_role and other_role and own_role ~= other_role then
    return "a role must not reach into another (hand it a function in worker/roles.lua)"
  end
end

local failed = false
for _, path in ipairs(arg) do
  local from, number = path:match("scripts/moonpost/(.*)%.lua$"):gsub("/", "."), 0
  for line in io.lines(path) do
    number = number + 1
    for name in line:gsub("%-%-.*", ""):gmatch "require ?%(?[\"']moonpost%f[.\"']%.?([%w_.]*)" do
      local reason = fault(from, name == "" and "init" or name)
      if reason then
        failed = true
        io.stderr:write(("%s:%d: requires moonpost.%s, but %s\n"):format(path, number, name, reason))
      end
    end
  end
end
os.exit(not failed)
