-- Times a 5 ms timer while calls wait on slow servers. Arguments: the HTTP server's URL, and how many calls.

local moonpost = require "moonpost"
local now = moonpost.clock

local url, count = arg[1], tonumber(arg[2])
local MAILS, ROUNDS, TICK = 32, 3, 0.005
local replies, failure, delays, own = 0, nil, {}, {}

-- Seconds for which the loop's thread was ready to run, and had no core.
local function starved()
  local file <close> = assert(io.open "/proc/thread-self/schedstat")
  return select(2, file:read("n", "n")) / 1e9
end

for _ = 1, count > 0 and MAILS or 0 do
  moonpost.spawn(function()
    moonpost.mail.send { to = "stall@example.org", text = "hello", timeout = "1m" }
  end)
end
-- All start in one instant. The first round opens the connections, and the others reuse them.
for _ = 1, count do
  moonpost.spawn(function()
    for _ = 1, ROUNDS do
      local ok, err = pcall(moonpost.http.post, url .. "/?delay=1&size=1000", { json = { id = 1 } })
      replies, failure = replies + 1, failure or not ok and err
    end
  end)
end

local started = now()
while replies < count * ROUNDS or now() < started + ROUNDS do
  local due, before = now() + TICK, starved()
  moonpost.sleep "5ms"
  delays[#delays + 1] = now() - due
  own[#delays] = delays[#delays] - (starved() - before)
end
assert(not failure, failure)
print(moonpost.json.encode { delays = delays, own = own })
