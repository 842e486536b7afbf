-- Sends COUNT messages from 1,000 tasks, and times them from the first send to the last commit.

local moonpost = require "moonpost"

local SENDERS, PAD = 1000, ("x"):rep(236)
local count = math.tointeger(tonumber((...)))
local sent, handled = 0, 0

function moonpost.state.handle(msg)
  handled = handled + 1
  if handled == count then
    -- Commits reach Redis in order, so this write shows when the last one is in.
    msg:write("SET", "$APP:finished", "1")
  end
end

local function sender()
  while sent < count do
    sent = sent + 1
    moonpost.send("job", { n = sent, pad = PAD })
  end
end

local start, senders = moonpost.clock(), {}
for index = 1, SENDERS do
  senders[index] = moonpost.spawn(sender)
end
for _, task in ipairs(senders) do
  task:join()
end
while handled < count or moonpost.redis.call("DEL", "$APP:finished") == 0 do
  moonpost.sleep "2ms"
end
print(moonpost.json.encode { count = handled, seconds = moonpost.clock() - start })
