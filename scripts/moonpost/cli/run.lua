-- `moonpost run`: a worker, until it is told to stop.

local Condition = require "moonpost.async.condition"
local Systemd = require "moonpost.worker.systemd"
local Worker = require "moonpost.worker"
local common = require "moonpost.cli.common"
local redis_checks = require "moonpost.operations.doctor.redis"
local reload = require "moonpost.worker.reload"
local scripts = require "moonpost.ledger.scripts"
local task = require "moonpost.async.task"

-- What other commands load on first use.
local LAZY_MODULES = "app.specs clients.broker clients.descriptors clients.keyspace clients.mail clients.sql "
  .. "message.table_schema timers.cron"

local run = {}

---Reads all of our own files now: later there may be no descriptor free, or an upgrade may have replaced them.
---@param host moonpost.Host
local function load_everything(host)
  for name in LAZY_MODULES:gmatch "%S+" do
    require("moonpost." .. name)
  end
  for _, file in ipairs(assert(host.files.list(host.system.scripts .. "/moonpost/ledger/redis"))) do
    local name = file:match "^(.*)%.lua$"
    if name and not name:find "^prelude" then
      assert(scripts[name])
    end
  end
end

---@param parser any
function run.define(parser)
  common.define_roles(parser, table.concat(Worker.ROLES, ","))
end

---Starts a connected worker, and returns when it is to stop.
---@param worker moonpost.Worker
---@param options { test?: boolean, stopped?: boolean, stop?: moonpost.Condition, admin?: string, webhooks?: string, stale?: boolean }
function run.serve(worker, options)
  local loop, failure = worker.loop, nil
  load_everything(loop.host)
  local stop = options.stop or Condition.new()
  if not options.stop then
    common.on_stop(worker, function()
      options.stopped = true
      stop:notify()
    end)
  end
  worker.systemd = Systemd.start(worker)
  local isatty = loop.host.system.isatty
  local had_terminal = isatty(2)
  common.on_signal(loop, { "HUP" }, function()
    if had_terminal and not isatty(2) then
      stop:notify() -- A real hang-up: the terminal was closed, and nobody is left to press Ctrl-C.
    else
      loop:spawn(reload.run, worker, options.test)
    end
  end)
  -- The HTTP side answers from now on, whatever the servers do. A default address gives way to a free port.
  local setting = worker:setting "ADMIN"
  local address = setting or options.admin
  if address then
    worker:add_listener("admin", require("moonpost.admin").open(worker, address, not setting))
    worker.log:info("the dashboard is at " .. worker.admin.url)
  end
  setting = worker:setting "WEBHOOKS"
  address = setting or (next(worker.app.webhooks) and options.webhooks)
  if address then
    worker:add_listener("webhooks", require("moonpost.webhooks").open(worker, address, not setting))
    worker.log:info("webhooks are taken at " .. worker.webhooks.listener.url)
  end
  loop:spawn(function()
    local ok, ready = pcall(function()
      worker:start()
      if options.stale then
        loop:spawn(reload.run, worker, options.test)
      end
      return worker:await_ready()
    end)
    if not ok then
      failure = ready
      stop:notify()
    elseif ready then
      worker.systemd:ready()
      worker.log:info("ready", { app = worker.app.name, roles = table.concat(worker.roles, ","), worker = worker.id })
      for _, finding in ipairs(redis_checks.durability(worker)) do
        if finding.level == "warn" or finding.level == "fail" then
          worker.log:warn(("%s (%s)"):format(finding.message, finding.advice))
        end
      end
    end
  end)
  if not options.stopped then
    stop:wait()
  end
  if failure then
    error(failure, 0)
  end
  worker.systemd:stopping()
end

---@param loop moonpost.Loop
---@param args table
function run.run(loop, args)
  -- A SIGHUP during the first load must not end the process, and may mean that what was read is already out of date.
  local options, loading = {}, true
  common.on_signal(loop, { "HUP" }, function()
    options.stale = options.stale or loading
  end)
  local worker <close> = common.open(loop, args)
  task.sleep(0.001) -- The loop reports such a signal on its next turn.
  loading = false
  run.serve(worker, options)
end

return run
