-- One load of an app: its own globals, its own module cache, and the tasks and timers that its code started.

local app = require "moonpost.app"
local errors = require "moonpost.errors"
local guard = require "moonpost.app.guard"
local release = require "moonpost.app.release"
local text = require "moonpost.text"
local validation = require "moonpost.app.validation"

local LOAD_SECONDS, LOAD_CPU_SECONDS = 10, 1

---@class moonpost.Generation
---@field number integer
---@field app moonpost.AppSpec Absent while it loads, as is the next.
---@field release string Names the files that ran while it loaded; see app/release.lua.
---@field env table
---@field folder string
---@field files table<string, true> The paths of the app's files that it has loaded.
---@field sources table<string, string> The text of those files, by their paths within the folder.
---@field on_trial? boolean It is a canary's, and has not been promoted.
---@field secrets table<string, string> Those that its code has read, by name.
---@field busy integer Handlers and hooks that are running on it.
---@field state "loaded"|"active"|"retired"
---@field worker moonpost.Worker For the scopes of its code, through which the public API finds it.
---@field package source string|table
---@field package kept? table<string, string> Stands in for the files.
---@field package scopes table<moonpost.Scope, integer> Its tasks, by age.
---@field package started integer
---@field package held function[] Tasks that wait for `activate`.
local Generation = {}
Generation.__index = Generation

---@package
---@param path string
---@param name string
---@return string? source
---@return string? reason
function Generation:read(path, name)
  local kept = self.kept
  if kept and (kept[name] or not self.app) then
    return kept[name], name .. ": the release had no such file"
  end
  local file <close>, reason = io.open(path, "rb")
  return file and file:read "a", reason or path .. ": is a folder"
end

---@param path string
---@param name string How errors name the file.
---@return function? chunk
---@return string? reason
---@return boolean? missing
function Generation:compile(path, name)
  local source, reason = self:read(path, name)
  if not source then
    return nil, reason, true
  end
  self.files[path], self.sources[name] = true, source
  source = source:gsub("^\xEF\xBB\xBF", ""):gsub("^#!", "--")
  if source:find "^\xFF\xFE" or source:find "^\xFE\xFF" then
    return nil, name .. ": the file is saved as UTF-16 (save it as UTF-8)"
  elseif source:find "^\27" then
    return nil, name .. ": the file is not Lua source (precompiled chunks are not loaded)"
  end
  return load(source, "@" .. name, "t", self.env)
end

---Loads the app's own modules afresh for each generation; any other is the process's.
---@package
---@param loaded table<string, any>
---@return fun(name: string): any
function Generation:private_require(loaded)
  local loading = {}
  return function(name)
    if type(name) ~= "string" or loaded[name] ~= nil then
      return loaded[name] or (type(name) ~= "string" and require(name))
    end
    local stem = name:gsub("%.", "/")
    for _, file in ipairs(name:find "^moonpost%f[.\0]" and {} or { stem .. ".lua", stem .. "/init.lua" }) do
      local chunk, reason, missing = self:compile(self.folder .. "/" .. file, file)
      if chunk and loading[name] == coroutine.running() then
        error(("module %s requires itself, directly or through others"):format(text.quote(name)), 2)
      elseif chunk then
        loading[name] = coroutine.running()
        local _ <close> = setmetatable({}, {
          __close = function()
            loading[name] = nil
          end,
        })
        local module = chunk(name, file)
        if module ~= nil or loaded[name] == nil then
          loaded[name] = module == nil or module
        end
        return loaded[name]
      elseif not missing then
        error(reason, 0)
      end
    end
    local found, module = pcall(require, name)
    if not found and type(module) == "string" and text.starts(module, ("module '%s' not found"):format(name)) then
      errors.raise(
        "missing",
        "module %s not found: there is no %s.lua beside app.lua, and no such library",
        text.quote(name),
        stem
      )
    elseif not found then
      error(module, 0)
    end
    return module
  end
end

---@param worker moonpost.Worker
---@param number integer
---@param folder string
---@return moonpost.Generation
local function blank(worker, number, folder)
  local self = setmetatable({
    worker = worker,
    number = number,
    folder = folder,
    files = {},
    sources = {},
    secrets = {},
    busy = 0,
    state = "loaded",
    scopes = {},
    started = 0,
    held = {},
  }, Generation)
  local env, loaded = setmetatable({ coroutine = guard.coroutine }, { __index = _G }), { coroutine = guard.coroutine }
  for name, value in pairs(worker.options.globals or {}) do
    env[name], loaded[name] = value, value
  end
  env._G, env.require = env, self:private_require(loaded)
  if worker.options.wrap_require then
    env.require = worker.options.wrap_require(env.require)
  end
  env.package = setmetatable({ loaded = loaded }, { __index = package, __newindex = package })
  self.env = env
  return self
end

---Loads and checks an app. Nothing that its code starts runs before `activate`, so a failure changes nothing.
---@param worker moonpost.Worker
---@param source string|table The path of app.lua, or what it would return.
---@param number integer
---@param kept? table<string, string> The sources of an earlier generation, which are loaded in place of the files.
---@return moonpost.Generation?
---@return moonpost.Error?
function Generation.load(worker, source, number, kept)
  local folder, file = ".", "app.lua"
  if type(source) == "string" then
    folder, file = source:match "^(.*)/" or ".", source:match "[^/]*$"
  end
  local self, given = blank(worker, number, folder), source
  self.source, self.kept = source, kept
  if type(source) == "string" then
    local chunk, reason, missing = self:compile(source, file)
    if not chunk then
      local advice = missing and " (name the app with --app FILE, or start one with `moonpost new DIR`)" or ""
      return nil, errors.new("invalid", reason .. advice)
    end
    local cpu = math.max(LOAD_CPU_SECONDS, worker.app and worker.app.limits.cpu or 0)
    local ok
    ok, given = guard.call({ worker = worker, generation = self, timeout = LOAD_SECONDS, cpu = cpu }, chunk)
    if not ok then
      return nil, errors.new("invalid", given.trace[1] and given.text or file .. ": " .. given.text)
    end
  end
  local ok, result = pcall(app.settle, given)
  if not ok then
    return nil, errors.new("invalid", file .. ": " .. tostring(result))
  end
  self.app, self.release = result, release.name(worker.host, source, self.sources, result.release)
  validation.install(self)
  return self
end

---@return moonpost.Code
function Generation:code()
  return { release = self.release, app = self.source, sources = self.sources }
end

---Runs `start` as a task once this generation is active, and stops its scope when the generation ends.
---@param scope moonpost.Scope
---@param start fun()
function Generation:own(scope, start)
  local function run()
    start()
    self.scopes[scope] = nil
  end
  if not scope.pinned then
    self.started = self.started + 1
    self.scopes[scope] = self.started
  end
  if self.state == "loaded" then
    self.held[#self.held + 1] = run
  else
    self.worker.loop:spawn(run)
  end
end

function Generation:activate()
  self.state = "active"
  for _, run in ipairs(self.held) do
    self.worker.loop:spawn(run)
  end
  self.held = {}
end

---Stops the tasks of a retired generation; those that a handler or hook started only once no handler is left.
function Generation:sweep()
  local doomed, scopes = {}, self.scopes
  for scope in pairs(self.state == "retired" and scopes or {}) do
    doomed[#doomed + 1] = (self.busy == 0 or not scope.handling) and scope or nil
  end
  table.sort(doomed, function(a, b)
    return scopes[a] < scopes[b]
  end)
  for _, scope in ipairs(doomed) do
    guard.stop(scope, errors.new("cancelled", "its generation has ended"))
  end
end

function Generation:retire()
  self.state = "retired"
  self:sweep()
end

---Calls a handler or hook of this generation, from a task.
---@param scope moonpost.Scope
---@param fn function
---@param argument? any
---@return boolean ok
---@return any first
---@return any second
function Generation:call(scope, fn, argument)
  local shares = self.worker.shares
  self.busy, shares.running = self.busy + 1, shares.running + 1
  local ok, first, second = guard.call(scope, fn, argument)
  self.busy, shares.running = self.busy - 1, shares.running - 1
  if self.busy == 0 and self.state == "retired" then
    self:sweep()
  end
  return ok, first, second
end

---@param timeout? number
---@return moonpost.Scope
function Generation:scope(timeout)
  local worker, cpu = self.worker, self.app.limits.cpu
  return { worker = worker, generation = self, timeout = timeout, cpu = cpu, share = worker.share, handling = true }
end

return Generation
