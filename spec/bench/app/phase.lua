-- One phase of a growth scenario. Its argument is JSON: it sends `send` messages with `bytes` of padding from `senders`
-- tasks, with a `delay` if there is one, and ends when `handle` messages have run here.

local moonpost = require "moonpost"

local plan = moonpost.json.decode((...))
local pad, routes, sent = ("x"):rep(plan.bytes or 236), tonumber(os.getenv "BENCH_CONSUMERS" or 1), 0
local options = plan.delay and { delay = plan.delay }

local start, senders = moonpost.clock(), {}
for index = 1, plan.send and (plan.senders or 1000) or 0 do
  senders[index] = moonpost.spawn(function()
    while sent < plan.send do
      sent = sent + 1
      moonpost.send("job" .. sent % routes + 1, { n = sent, pad = pad }, options)
    end
  end)
end
for _, task in ipairs(senders) do
  task:join()
end
while moonpost.state.runs < (plan.handle or 0) do
  moonpost.sleep "10ms"
end
print(moonpost.json.encode { seconds = moonpost.clock() - start })
