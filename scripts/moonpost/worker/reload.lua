-- Hot reload: loads a new generation beside the running one, and swaps only if everything about it is in order.

local Condition = require "moonpost.async.condition"
local Generation = require "moonpost.app.generation"
local Topology = require "moonpost.worker.topology"
local errors = require "moonpost.errors"
local native = require "moonpost.native"
local old_workers = require "moonpost.worker.old_workers"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local START_SECONDS = 0.05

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
---@param old moonpost.AppSpec
---@param new moonpost.AppSpec
---@return moonpost.Error? refusal
local function prepare_broker(topology, old, new)
  local plan, changed = additions(old, new)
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
---@return true?
---@return moonpost.Error?
local function attempt(worker, test)
  local generation, err = Generation.load(worker, worker.options.app, worker.generation.number + 1)
  if not generation then
    return nil, err
  end
  local old, new = worker.app, generation.app
  for _, key in ipairs { "name", "partitions", "queue_type" } do
    if old[key] ~= new[key] then
      return nil, errors.new("invalid", ("app.lua: %s cannot change in a reload, since %s"):format(key, FIXED[key]))
    end
  end
  if test then
    err = require("moonpost.app.specs").run(worker, generation.folder)
    if err then
      return nil, err
    end
  end
  local refusal = old_workers.refusal(worker.control, new, worker.loop.now())
    or prepare_broker(worker.topology, old, new)
  if refusal then
    return nil, refusal
  elseif worker.stopping then
    return nil, errors.new("cancelled", "the worker is stopping")
  end
  worker:adopt(generation)
  if worker.upkeep then
    worker.upkeep:reloaded(old)
  else
    worker.topology.app = new
  end
  return true
end

---Reloads a worker's app, once it has started and any reload that is under way has ended.
---@param worker moonpost.Worker
---@param test? boolean Run the app's specs first.
---@return true?
---@return moonpost.Error? err Why the old generation stays.
function reload.run(worker, test)
  while not (worker.started or worker.stopping) do
    task.sleep(START_SECONDS)
  end
  while under_way[worker] do
    under_way[worker]:wait()
  end
  local done = Condition.new()
  under_way[worker] = done
  if worker.systemd then
    worker.systemd:reloading()
  end
  local ok, err = attempt(worker, test)
  if worker.systemd then
    worker.systemd:reloaded(err)
  end
  under_way[worker] = nil
  done:notify_all()
  if err then
    worker.log:error("reload refused: " .. err.message, { generation = worker.generation.number })
  else
    worker.log:info("reloaded", { generation = worker.generation.number })
  end
  worker.presence.reload_error = err and text.clip(err.message, 4000)
  worker.presence:refresh()
  return ok, err
end

return reload
