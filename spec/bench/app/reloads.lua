-- Under `moonpost exec`, beside examples/orders: reloads it COUNT times with orders in flight, and prints the cost.

local guard = require "moonpost.app.guard"
local host = require "moonpost.host"
local moonpost = require "moonpost"
local reload = require "moonpost.worker.reload"

local WARM, ORDERS = 10, 5
local count, worker = math.tointeger(...), guard.scope().worker

-- The longest gap between two ticks is how long the loop was held, plus up to a millisecond.
local longest = 0
moonpost.spawn(function()
  while true do
    local before = moonpost.clock()
    moonpost.sleep "1ms"
    longest = math.max(longest, moonpost.clock() - before)
  end
end)

local function memory(shipped)
  local deadline = moonpost.clock() + 60
  while moonpost.redis.call("LLEN", "shop:shipped") < shipped do
    assert(moonpost.clock() < deadline, "some orders were not shipped")
    moonpost.sleep "10ms"
  end
  collectgarbage()
  collectgarbage()
  return { heap = collectgarbage "count" * 1024, resident = host.system.usage().rss }
end

-- Filled beforehand, so that its growth is not counted.
local result = { pauses = {} }
for round = 1, count do
  result.pauses[round] = 0
end
for round = 1, count do
  for index = 1, ORDERS do
    moonpost.send("order.created", { id = round * ORDERS + index, cents = 100, card = "1111" })
  end
  moonpost.sleep "3ms"
  longest = 0
  assert(reload.run(worker))
  moonpost.sleep "3ms"
  result.pauses[round] = longest
  if round == math.min(WARM, count) then
    result.early = memory(round * ORDERS)
  end
end
result.late = memory(count * ORDERS)
print(moonpost.json.encode(result))
