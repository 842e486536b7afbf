-- A child process in waiting style: start it, wait for it, stop it, or run it and keep what it printed.

local Condition = require "moonpost.async.condition"
local errors = require "moonpost.errors"
local text = require "moonpost.text"

local STOP_SECONDS = 10
local RUN_SECONDS = 60

---@class moonpost.Child
---@field pid integer
---@field private loop moonpost.Loop
---@field private id integer
---@field private process moonpost.Process
---@field private exit? integer
---@field private exited moonpost.Condition
local Child = {}
Child.__index = Child

---@package
function Child:reap()
  self.exit = self.process:status()
  if self.exit then
    self.loop:unwatch(self.id)
    self.process:close()
    self.exited:notify_all()
  end
end

---@param loop moonpost.Loop
---@param options moonpost.ProcessOptions
---@return moonpost.Child?
---@return moonpost.Error?
function Child.start(loop, options)
  local self = setmetatable({ loop = loop, exited = Condition.new() }, Child)
  self.id = loop:watch(function()
    self:reap()
  end)
  local process, reason = loop.host.process.spawn(self.id, options)
  if not process then
    loop:unwatch(self.id)
    return nil, errors.new("unavailable", ("cannot start %s: %s"):format(text.quote(options.argv[1]), reason))
  end
  self.process, self.pid = process, process.pid
  return self
end

---@return integer? status The exit status, or 128 plus the signal; nil while it runs.
function Child:status()
  return self.exit
end

---@param seconds number
---@return integer? status Nil if it still runs after that time.
function Child:wait(seconds)
  if not self.exit then
    self.exited:wait(seconds)
  end
  return self.exit
end

---Does nothing to a child that has ended.
---@param name "TERM"|"INT"|"HUP"|"KILL"|"STOP"|"CONT"
function Child:signal(name)
  if not self.exit then
    self.process:kill(name)
  end
end

---@return integer? status
function Child:kill()
  self:signal "KILL"
  return self:wait(STOP_SECONDS)
end

---Asks it to end, and kills it if it has not after `seconds`.
---@param seconds? number
---@return integer? status
function Child:stop(seconds)
  self:signal "TERM"
  -- A frozen process acts on TERM only once it runs again.
  self:signal "CONT"
  return self:wait(seconds or STOP_SECONDS) or self:kill()
end

---What a child has written to a file so far.
---@param path string
---@param from? integer The number of bytes to skip.
---@return string
function Child.output(path, from)
  local file <close> = io.open(path, "rb")
  return file and file:seek("set", from or 0) and file:read "a" or ""
end

---@class moonpost.RunOptions
---@field argv string[]
---@field env? table<string, string|false>
---@field cwd? string
---@field input? string The bytes of its standard input.
---@field timeout? number Seconds until it is killed; 60 by default.

---@class moonpost.RunResult
---@field status integer
---@field stdout string
---@field stderr string

---Runs a program to its end. A status other than 0 is a result; an error of code "timeout" carries what it printed.
---@param loop moonpost.Loop
---@param options moonpost.RunOptions
---@return moonpost.RunResult?
---@return moonpost.Error?
function Child.run(loop, options)
  local files = loop.host.files
  local folder, reason = files.temporary_folder "moonpost-child"
  if not folder then
    return nil, errors.new("unavailable", ("cannot make a temporary folder: %s (check TMPDIR)"):format(reason))
  end
  local _ <close> = setmetatable({}, {
    __close = function()
      files.remove(folder)
    end,
  })
  local stdin, stdout, stderr = folder .. "/stdin", folder .. "/stdout", folder .. "/stderr"
  assert(assert(io.open(stdin, "wb")):write(options.input or "")):close()
  local child, err = Child.start(loop, {
    argv = options.argv,
    env = options.env,
    cwd = options.cwd,
    stdin = stdin,
    stdout = stdout,
    stderr = stderr,
    group = true,
  })
  if not child then
    return nil, err
  end
  local seconds = options.timeout or RUN_SECONDS
  local status = child:wait(seconds)
  local result = { status = status or child:kill(), stdout = Child.output(stdout), stderr = Child.output(stderr) }
  if not status then
    local message = ("%s did not end within %gs"):format(text.quote(options.argv[1]), seconds)
    return nil, errors.new("timeout", message, result)
  end
  return result
end

return Child
