-- Sends COUNT messages at RATE a second, and times each from the start of its send to its handler.

local moonpost = require "moonpost"

local PAD = ("x"):rep(236)
local count, rate = ...
count, rate = math.tointeger(tonumber(count)), tonumber(rate)
local sent_at, latencies, handled, sends = {}, {}, 0, {}

function moonpost.state.handle(_, n)
  latencies[n], handled = moonpost.clock() - sent_at[n], handled + 1
end

local start = moonpost.clock()
for n = 1, count do
  moonpost.sleep(("%.0fms"):format(math.max(1, (start + n / rate - moonpost.clock()) * 1000)))
  sends[n] = moonpost.spawn(function()
    sent_at[n] = moonpost.clock()
    moonpost.send("job", { n = n, pad = PAD })
  end)
end
for _, task in ipairs(sends) do
  task:join()
end
while handled < count do
  moonpost.sleep "10ms"
end
print(moonpost.json.encode { count = handled, latencies = latencies })
