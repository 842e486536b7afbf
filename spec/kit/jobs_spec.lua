-- What the dashboard keeps in Redis, on the virtual clock: jobs and the charts' history.

local Jobs = require "moonpost.admin.jobs"
local guard = require "moonpost.app.guard"
local history = require "moonpost.ledger.history"
local shop = require "spec.kit.shop"
local stored = require "moonpost.ledger.jobs"

local function on_worker(t, fn)
  return t:run(function()
    return fn(guard.scope().worker)
  end)
end

local function idle() end

describe("a job", function()
  it("is stopped through Redis by another than the one who runs it", function()
    local t = shop.start(idle)
    local refs = {}
    for index = 1, 50 do
      refs[index] = "work:" .. index
    end
    local id = on_worker(t, function(worker)
      local get = worker.failures.get
      function worker.failures.get(...)
        require("moonpost.async.task").sleep(0.1)
        return get(...)
      end
      return Jobs.new(worker):start({ action = "discard", refs = refs }).id
    end)
    local function ask(verb)
      return on_worker(t, function(worker)
        return Jobs.new(worker):get(verb, id)
      end)
    end
    t:advance "1s"
    assert.is_true(ask("read").refused > 0)
    assert.is_true(ask("stop").stopping)
    t:advance "1s"
    local job = ask "read"
    assert.same({ "stopped", 50, true }, { job.state, job.total, job.refused < 20 })
  end)

  it("has failed once its worker is silent, and only the last 50 are kept", function()
    local t = shop.start(idle)
    for number = 1, 55 do
      on_worker(t, function(worker)
        stored.save(worker.ledger, { id = "j" .. number, state = "running", started_at = number }, worker:deadline())
      end)
      t:advance "1s"
    end
    local jobs = on_worker(t, function(worker)
      return Jobs.new(worker):list()
    end)
    assert.same({ 50, "j55", "running", "failed" }, { #jobs, jobs[1].id, jobs[1].state, jobs[20].state })
  end)
end)

it("the history has the last hour closely and the last day by the minute, in order and bounded", function()
  local t = shop.start(idle)
  local samples, now = on_worker(t, function(worker)
    local now = worker.control:counts(worker:deadline()).now
    for age = 90000, 0, -30 do
      for _ = 1, age < 100 and 2 or 1 do -- As from two workers.
        history.add(worker.ledger, { at = now - age, sent = age }, worker:deadline())
      end
    end
    return history.read(worker.ledger, 0, worker:deadline()), now
  end)
  assert.same({ 23 * 60 + 120, 86340, now }, { #samples, samples[1].sent, samples[#samples].at })
  for index = 2, #samples do
    local gap = samples[index].at - samples[index - 1].at
    assert.is_true(gap == 30 or (gap == 60 and samples[index].sent >= 3600))
  end
end)
