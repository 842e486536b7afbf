-- Sends COUNT messages of one key at 100 a second, and times each from the start of its send to its handler.

local moonpost = require "moonpost"

local PAD, count = ("x"):rep(236), math.tointeger(arg[1])
local sent_at, latencies, others = {}, {}, 0

function moonpost.state.handle(msg)
  if msg.key == "quiet" then
    latencies[#latencies + 1] = moonpost.clock() - sent_at[msg.data.n]
  else
    others = others + 1
  end
end

local start = moonpost.clock()
for n = 1, count do
  moonpost.sleep(("%.0fms"):format(math.max(1, (start + n / 100 - moonpost.clock()) * 1000)))
  sent_at[n] = moonpost.clock()
  moonpost.send("job", { n = n, k = "quiet", pad = PAD })
end
while #latencies < count do
  moonpost.sleep "10ms"
end
print(moonpost.json.encode { latencies = latencies, others = others })
