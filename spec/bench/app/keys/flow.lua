-- Sends COUNT messages from a task for each of KEYS keys, and times them until HANDLE messages have committed here.
-- With `plain`, the key is only in the data.

local moonpost = require "moonpost"

local PAD = ("x"):rep(236)
local count, keys, handle, plain = math.tointeger(arg[1]), math.tointeger(arg[2]), math.tointeger(arg[3]), arg[4]
local handled, disordered, last = 0, 0, {}

function moonpost.state.handle(msg)
  local n, key = msg.data.n, msg.data.k
  if key then
    disordered, last[key] = disordered + (n < (last[key] or 0) and 1 or 0), n
  end
  handled = handled + 1
  if handled == handle then
    msg:write("SET", "$APP:finished", "1")
  end
end

local start, senders = moonpost.clock(), {}
for index = 1, keys do
  senders[index] = moonpost.spawn(function()
    local key = "k" .. index
    local options = not plain and { key = key } or nil
    for n = index, count, keys do
      moonpost.send("job", { n = n, k = key, pad = PAD }, options)
    end
  end)
end
for _, task in ipairs(senders) do
  task:join()
end
while handle > 0 and (handled < handle or moonpost.redis.call("DEL", "$APP:finished") == 0) do
  moonpost.sleep "2ms"
end
print(moonpost.json.encode { count = handled, disordered = disordered, seconds = moonpost.clock() - start })
