-- `moonpost test --simulate` and `--replay`, through the real program.

local host = require "moonpost.host"
local support = require "spec.support"

local APP = [[
local moonpost = require "moonpost"
local function bill(msg)
  %s
end
return {
  name = "shop",
  routes = { order = { exchange = "shop" } },
  consumers = { billing = { exchange = "shop", bind = "order", handler = bill } },
}
]]
local SPEC = [[
it("counts each order once", function()
  require("moonpost.simulation").run {
    seeds = 1,
    workload = function(sim)
      sim:send("order", {})
    end,
    invariants = {
      ["counted once"] = function(sim)
        return tonumber(sim.redis:call("GET", "orders") or 0) <= 1
      end,
    },
  }
end)
]]

local function test(files, ...)
  local app = support.app(files, { MOONPOST_AMQP_URL = false, MOONPOST_REDIS_URL = false })
  return app:run("test", ...)
end

local function counting(call)
  return { ["app.lua"] = APP:format(call .. '("INCR", "orders")'), ["spec/orders_spec.lua"] = SPEC }
end

it("runs as many seeds as it is told, and counts their faults", function()
  local result = test(counting "msg:write", "--simulate", "12", "--first-seed=5")
  assert.equal(0, result.status, result.stdout)
  assert.matches("12 seeds held in [%d.]+s: .*commits %d+", result.stdout)
end)

it("names a seed that fails, which --replay then shows in full", function()
  local files = counting "moonpost.redis.call"
  local found = test(files, "--simulate", "500")
  assert.equal(1, found.status)
  local seed = found.stdout:match "moonpost test %-%-replay (%d+)"
  local replayed = test(files, "--replay", seed)
  assert.equal(1, replayed.status)
  assert.matches("seed " .. seed .. ":\n.*billing begins attempt 1.*billing begins attempt", replayed.stdout)
  assert.matches("seed " .. seed .. ' breaks "counted once"', replayed.stdout)
end)

it("refuses flags that make no sense, and a run in which nothing is simulated", function()
  for _, words in ipairs { { "--simulate" }, { "--simulate", "0" }, { "--replay=x" }, { "--first-seed", "3" } } do
    local result = test({}, table.unpack(words))
    assert.equal(2, result.status)
    assert.matches(words[1]:match "%a+", result.stderr)
  end
  local result = test({ ["spec/a_spec.lua"] = 'it("passes", function() end)' }, "--simulate", "5")
  assert.equal(1, result.status)
  assert.matches("no spec called", result.stderr)
end)

-- Lua hashes strings differently in each process, so this finds a role that depends on the order of `pairs`.
it("gives a seed the same trace in any process, whatever ran before it", function()
  local script = [[
    package.path = "./?.lua;" .. package.path
    local simulation, shop, traces = require "moonpost.simulation", require "spec.simulation.shop", {}
    for seed = %s do
      local function show(_, lines) traces[seed] = table.concat(lines, "\n") end
      simulation.order = { first = seed, count = 1, show = show }
      simulation.run(shop {})
    end
    io.stdout:write(table.concat(traces, "\n")):flush()
    os.exit(0, true)
  ]]
  local up = support.run { host.system.executable, "test", "-e", script:format "1, 20" }
  local down = support.run { host.system.executable, "test", "-e", script:format "20, 1, -1" }
  assert.same({ 0, 0 }, { up.status, down.status }, up.stderr)
  assert.matches("FAULT", up.stdout)
  assert.is_true(up.stdout == down.stdout)
end)
