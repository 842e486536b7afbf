-- `./dev test`: runs the specs in a few processes at once, since they mostly wait, and adds up their totals.

local Child = require "moonpost.async.child"
local Condition = require "moonpost.async.condition"
local databases = require "spec.support.databases"
local errors = require "moonpost.errors"
local host = require "moonpost.host"
local support = require "spec.support"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local PROCESSES = tonumber(host.getenv "MOONPOST_TEST_PROCESSES") or 6
local JOB_SECONDS = 600
-- These wait longest, so they go first. The others only compute, and keep every core busy to the end.
local FIRST = { "spec/faults", "spec/e2e/servers", "spec/e2e", "spec/host", "spec/topologies", "spec/upgrade" }
local REPORT = assert(host.files.absolute "spec/support/report.lua")

local loop = task.current().loop

-- A folder of such a name runs only when it is asked for. The specs in `release` need a build of the last release.
local ON_REQUEST = { slow = true, release = true }

local function specs_in(path, found)
  for _, name in ipairs(host.files.list(path) or {}) do
    if not ON_REQUEST[name] then
      specs_in(path .. "/" .. name, found)
    end
  end
  found[#found + 1] = path:find "_spec%.lua$" and path or nil
  return found
end

local function rank(name)
  for index, prefix in ipairs(FIRST) do
    if text.starts(name, prefix) then
      return index
    end
  end
  return #FIRST + 1
end

-- A job is one process, and runs one file. An example's specs run as its user would run them: together, from its folder.
local function plan(roots)
  local jobs, by_name = {}, {}
  for _, root in ipairs(roots) do
    for _, file in ipairs(specs_in(root:gsub("^%./", ""):gsub("/+$", ""), {})) do
      local example, inner = file:match "^(examples/[^/]+)/(.*)"
      local name = example or file
      if not by_name[name] then
        by_name[name] = { name = name, cwd = example, order = rank(name) .. name }
        jobs[#jobs + 1] = by_name[name]
      end
      table.insert(by_name[name], inner or file)
    end
  end
  table.sort(jobs, function(a, b)
    return a.order < b.order
  end)
  return jobs
end

local passed, failed, failures, children = 0, 0, {}, {}

local function run(job, flags, env, log)
  local argv = { host.system.executable, "test", "--output", REPORT, table.unpack(flags) }
  table.move(job, 1, #job, #argv + 1, argv)
  local options = { argv = argv, cwd = job.cwd, env = env, stdout = log, stderr = log, group = true }
  local child = errors.check(Child.start(loop, options))
  children[#children + 1] = child
  local status = child:wait(JOB_SECONDS)
  child:stop()
  local its_failures
  for line in Child.output(log):gmatch "([^\n]*)\n?" do
    local good, bad = line:match "^(%d+) passed, (%d+) failed$"
    if good then
      its_failures = tonumber(bad)
      passed, failed = passed + tonumber(good), failed + its_failures
    elseif line:find "^failed: " then
      failures[#failures + 1] = ("%s (%s)\n"):format(line, job.name)
    else
      io.stdout:write(job.cwd and line:gsub("^(%a+ +)spec/", "%1" .. job.cwd .. "/spec/") or line, "\n")
    end
  end
  -- A crash, or a leak that is reported at the exit.
  if not its_failures or (status ~= 0 and its_failures == 0) then
    local cause = status and "ended with status " .. status or ("was stopped after %ds"):format(JOB_SECONDS)
    failed, failures[#failures + 1] = failed + 1, ("failed: %s %s\n"):format(job.name, cause)
  end
  io.stdout:flush()
end

local roots, flags = {}, {}
for _, word in ipairs { ... } do
  local is_path = word:find "^%.?/?spec%f[/\0]" or word:find "^%.?/?examples%f[/\0]"
  if is_path and not host.files.kind(word) then
    errors.raise("usage", "%s does not exist", word)
  end
  table.insert(is_path and roots or flags, word)
end
local jobs = plan(roots[1] and roots or { "spec", "examples" })

-- A job that is alone starts the shared servers itself, if it needs them.
local env = jobs[2] and { MOONPOST_TEST_REDIS_URL = support.servers.redis_url() }
if env and not host.getenv "MOONPOST_TEST_AMQP_URL" then
  local broker = support.servers.managed()
  env.MOONPOST_TEST_AMQP_URL, env.MOONPOST_TEST_MANAGEMENT_URL = broker.url, broker.management_url
end
for _, dialect in ipairs(roots[1] and {} or databases.DIALECTS) do
  env[("MOONPOST_TEST_%s_URL"):format(dialect:upper())] = databases.shared(dialect).url
end
local logs, progress, taken, finished = support.folder(), Condition.new(), 0, 0
support.cleanup(function()
  -- After Ctrl-C, no further job starts.
  taken = #jobs
  for _, child in ipairs(children) do
    child:stop()
  end
end)
for _ = 1, PROCESSES do
  loop:spawn(function()
    while taken < #jobs do
      taken = taken + 1
      run(jobs[taken], flags, env, logs .. "/" .. taken)
      finished = finished + 1
      progress:notify()
    end
  end)
end
while finished < #jobs do
  progress:wait()
end
io.stdout:write(table.concat(failures), ("%d passed, %d failed\n"):format(passed, failed))
return failed == 0 and passed > 0 and 0 or 1
