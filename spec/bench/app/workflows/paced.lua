-- Sends COUNT messages on ROUTE at 100 a second, and times each from the start of its send to the handler that it sets
-- off. For `paid`, that is the second run of a workflow which waits for it.

local moonpost = require "moonpost"

local PAD, count, route = ("x"):rep(236), math.tointeger(arg[1]), arg[2]
local sent_at, latencies = {}, {}

function moonpost.state.ended(msg)
  latencies[#latencies + 1] = moonpost.clock() - sent_at[msg.data.n]
end

for n = 1, route == "paid" and count or 0 do
  moonpost.send("order", { n = n, pad = PAD })
end
while route == "paid" and moonpost.redis.call("ZCARD", "{$APP:0}:waiting:order:deadlines") < count do
  moonpost.sleep "10ms"
end
local start = moonpost.clock()
for n = 1, count do
  moonpost.sleep(("%.0fms"):format(math.max(1, (start + n / 100 - moonpost.clock()) * 1000)))
  sent_at[n] = moonpost.clock()
  moonpost.send(route, { n = n, pad = PAD })
end
while #latencies < count do
  moonpost.sleep "10ms"
end
print(moonpost.json.encode { latencies = latencies })
