-- Hot reload: loads a new generation beside the running one, and swaps only if everything about it is in order.

local Condition = require "moonpost.async.condition"
local Generation = require "moonpost.app.generation"
local Inventory = require "moonpost.ledger.inventory"
local Topology = require "moonpost.worker.topology"
local canary_plan = require "moonpost.worker.canary_plan"
local errors = require "moonpost.errors"
local native = require "moonpost.native"
local old_workers = require "moonpost.worker.old_workers"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local START_SECONDS, REDIS_SECONDS = 0.05, 2

local FIXED = {
  name = "it names the queues and the Redis keys",
  partitions = "it decides where each record is stored",
  queue_type = "a queue cannot change its type",
}

---@type table<moonpost.Worker, moonpost.Condition>
local under_way = setmetatable({}, { __mode = "k" })

local reload = {}

---@param old moonpost.AppSpec
---@param new moonpost.AppSpec
---@return moonpost.Declaration[] plan What the new app declares, and the old one did not.
---@return moonpost.Declaration? changed One that both apps declare, in different ways.
local function additions(old, new)
  local known, plan, changed = {}, {}, nil
  for _, declaration in ipairs(Topology.plan(old)) do
    known[declaration.title] = declaration.fields
  end
  for _, declaration in ipairs(Topology.plan(new)) do
    local before, fields = known[declaration.title], declaration.fields
    if not before or native.amqp.encode_table(before) ~= native.amqp.encode_table(fields) then
      plan[#plan + 1] = declaration
      changed = changed or (before and not (before.passive or fields.passive) and declaration)
    end
  end
  return plan, changed or nil
end

---Declares what is new. While the broker is away, that is left until it is back.
---@param topology moonpost.Topology
---@param new moonpost.AppSpec
---@param plan moonpost.Declaration[]
---@param changed? moonpost.Declaration
---@return moonpost.Error? refusal
local function prepare_broker(topology, new, plan, changed)
  local err = topology:refuse_streams(new) or select(2, topology:apply(plan, true))
  if not err or err.code ~= "unavailable" then
    return err
  elseif changed then
    local advice = changed.method == "queue.declare" and "give the consumer another `queue`" or "use another name"
    local message = "%s is declared in another way than before, which RabbitMQ will refuse when it is back (%s)"
    return errors.new("refused", message:format(changed.title, advice))
  end
  return nil
end

---@param worker moonpost.Worker
---@param test? boolean
---@param code? moonpost.Code In place of the files.
---@return moonpost.Generation?
---@return moonpost.Error?
local function load(worker, test, code)
  local source, number = code and code.app or worker.options.app, worker.generation.number + 1
  local generation, err = Generation.load(worker, source, number, code and code.sources)
  if not generation then
    return nil, err
  end
  for _, key in ipairs { "name", "partitions", "queue_type" } do
    if worker.app[key] ~= generation.app[key] then
      return nil, errors.new("invalid", ("app.lua: %s cannot change in a reload, since %s"):format(key, FIXED[key]))
    end
  end
  err = test and require("moonpost.app.specs").run(worker, generation.folder)
    or old_workers.refusal(worker.control, generation.app, worker.loop.now())
  return not err and generation or nil, err
end

---@param worker moonpost.Worker
---@param generation? moonpost.Generation
---@param err? moonpost.Error Why there is none.
---@return moonpost.Error?
local function switch(worker, generation, err)
  if not generation then
    return err
  end
  local old, new, canary = worker.app, generation.app, worker.releases.canary
  local refusal = prepare_broker(worker.topology, new, additions(old, new))
  if refusal then
    return refusal
  elseif worker.stopping then
    return errors.new("cancelled", "the worker is stopping")
  elseif generation.state == "retired" then
    -- The canary has lapsed while the broker was asked, and its tasks are stopped.
    return switch(worker, load(worker, false, generation:code()))
  elseif canary and canary.generation == generation then
    canary:promote()
  end
  worker:adopt(generation)
  if worker.upkeep then
    worker.upkeep:reloaded(old)
  else
    worker.topology.app = new
  end
end

---For a promotion or a rollback.
---@param worker moonpost.Worker
---@param request moonpost.ReloadRequest
---@return moonpost.Error?
local function switch_to_kept(worker, request)
  local releases, name = worker.releases, assert(request.release)
  local tried, code, err = releases.canary and releases.canary.generation, releases:find(name), nil
  if tried and tried.release == name then
    err = switch(worker, tried)
  elseif name ~= worker.generation.release and code then
    err = switch(worker, load(worker, false, code))
  elseif name ~= worker.generation.release then
    local message = "it does not have the code of release %s, since it has started or reloaded later (put those "
      .. "files in place, and reload)"
    err = errors.new("refused", message:format(name))
  end
  if request.rollback and not err then
    releases.previous = nil -- A second rollback must not bring back what the first has removed.
  end
  return err
end

---Waits until the worker has started, and any reload that is under way has ended.
---@param worker moonpost.Worker
---@return table turn Keep it in a `<close>` variable.
local function take_turn(worker)
  while not (worker.started or worker.stopping) do
    task.sleep(START_SECONDS)
  end
  while under_way[worker] do
    under_way[worker]:wait()
  end
  local done = Condition.new()
  under_way[worker] = done
  return setmetatable({}, {
    __close = function()
      under_way[worker] = nil
      done:notify_all()
    end,
  })
end

---@param worker moonpost.Worker
---@param request { test: boolean?, release: string?, rollback: boolean? }
---@return true?
---@return moonpost.Error? err Why the old generation stays.
function reload.answer(worker, request)
  local _ <close> = take_turn(worker)
  if worker.systemd then
    worker.systemd:reloading()
  end
  local err
  if request.release then
    err = switch_to_kept(worker, request --[[@as moonpost.ReloadRequest]])
  else
    if worker.releases.canary and worker.releases.canary.generation then
      worker.releases:drop_canary "it was told to reload"
    end
    err = switch(worker, load(worker, request.test))
  end
  if worker.systemd then
    worker.systemd:reloaded(err)
  end
  local fields = { generation = worker.generation.number, release = worker.generation.release }
  if err then
    worker.log:error("reload refused: " .. err.message, fields)
  else
    worker.log:info(request.rollback and "rolled back" or "reloaded", fields)
  end
  worker.presence.reload_error = err and text.clip(err.message, 4000)
  worker.presence:refresh()
  return not err or nil, err
end

---Reloads a worker's app from its files.
---@param worker moonpost.Worker
---@param test? boolean Run the app's specs first.
---@return true?
---@return moonpost.Error? err Why the old generation stays.
function reload.run(worker, test)
  return reload.answer(worker, { test = test })
end

---@param worker moonpost.Worker
---@param canary moonpost.Canary
---@param new moonpost.AppSpec
---@return moonpost.Error? refusal
local function prepare_canary(worker, canary, new)
  local queues, refusal = canary_plan.queues(worker.app, new)
  if not queues then
    return refusal
  end
  local plan, items, all, changed = {}, {}, additions(worker.app, new)
  for _, declaration in ipairs(all) do
    local item = declaration.item
    if item and queues[item.queue] then
      canary.declared[Inventory.id(item)], items[#items + 1] = item, item
    end
    plan[#plan + 1] = (not item or queues[item.queue] or declaration == changed) and declaration or nil
  end
  refusal = prepare_broker(worker.topology, new, plan, changed)
  if not refusal and plan[1] and not worker.amqp.connection then
    return errors.new("unavailable", ("RabbitMQ is away, so %s cannot be declared"):format(plan[1].title))
  end
  worker.inventory:add(items, worker.loop.now() + REDIS_SECONDS)
  return refusal
end

---Loads the files as a canary, beside the generation that runs.
---@param worker moonpost.Worker
---@param canary moonpost.Canary
function reload.try(worker, canary)
  local _ <close> = take_turn(worker)
  local generation, err = load(worker, canary.order.test)
  if generation and not canary:is_over() then
    err = prepare_canary(worker, canary, generation.app)
  end
  if err then
    canary:drop(err.message)
  elseif generation and not canary:is_over() then
    canary:begin(generation)
  end
end

return reload
