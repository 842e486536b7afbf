-- A program that a spec runs. It ends with the block, its log is shown on failure, and a sanitizer's report fails it.

local Child = require "moonpost.async.child"
local eventually = require "spec.support.eventually"
local scope = require "spec.support.scope"
local scratch = require "spec.support.scratch"
local task = require "moonpost.async.task"

local EXIT_SECONDS = 60
-- Long enough for an orderly exit, which is when leaks are reported.
local CLEANUP_SECONDS = 3

local Process = {}
Process.__index = Process

-- Options: `env`, `cwd`, and `input`, the bytes of its standard input.
function Process.start(argv, options)
  options = options or {}
  local folder = scratch.folder { stdin = options.input or "" }
  local self = setmetatable({ folder = folder }, Process)
  self.title = table.concat(argv, " "):gsub("^%S*/", ""):sub(1, 120)
  self.child = assert(Child.start(task.current().loop, {
    argv = argv,
    env = options.env,
    cwd = options.cwd,
    stdin = folder .. "/stdin",
    stdout = folder .. "/stdout",
    stderr = folder .. "/stderr",
    group = true,
  }))
  self.pid = self.child.pid
  scope.on_failure(("stderr of `%s`"):format(self.title), function()
    return self:log()
  end)
  scope.cleanup(function()
    self.child:stop(CLEANUP_SECONDS)
    local log = self:log()
    if log:find "ERROR: %a+Sanitizer" or log:find ":%d+:%d+: runtime error: " then
      error(("a sanitizer reported on `%s`:\n%s"):format(self.title, log), 0)
    end
  end)
  return self
end

-- Runs it to its end, and returns `{ status, stdout, stderr }`. It also takes the option `timeout`.
function Process.run(argv, options)
  local self = Process.start(argv, options)
  return { status = self:wait(options and options.timeout), stdout = self:output(), stderr = self:log() }
end

function Process:log()
  return scratch.read(self.folder .. "/stderr")
end

function Process:output()
  return scratch.read(self.folder .. "/stdout")
end

-- Waits until its stderr or stdout matches a Lua pattern, and returns the captures.
function Process:await(pattern, seconds)
  local found = eventually(function()
    local ended = self:status()
    local captures = { (self:log() .. self:output()):match(pattern) }
    return (captures[1] or ended) and captures
  end, ("`%s` to print %q"):format(self.title, pattern), seconds)
  if not found[1] then
    error(("`%s` ended with status %d and never printed %q"):format(self.title, self:status(), pattern), 2)
  end
  return table.unpack(found)
end

-- The exit status, or nil while it runs.
function Process:status()
  return self.child:status()
end

-- Waits for its end, and returns the exit status.
function Process:wait(seconds)
  seconds = seconds or EXIT_SECONDS
  return self.child:wait(seconds) or error(("`%s` still runs after %gs"):format(self.title, seconds), 2)
end

function Process:signal(name)
  self.child:signal(name)
end

-- Sends SIGTERM, and returns the exit status.
function Process:stop(seconds)
  self:signal "TERM"
  return self:wait(seconds)
end

function Process:kill()
  return self.child:kill()
end

return Process
