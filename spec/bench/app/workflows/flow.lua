-- Goes through the phases that follow COUNT, and times them. Each sends on the route of its name from 1,000 tasks:
-- `plain`; `order`, until all wait; `paid`, until those are done; or `fan`, one message that gathers COUNT items.

local moonpost = require "moonpost"

local SENDERS, count, pads, padding = 1000, math.tointeger(arg[1]), {}, 0
-- Redis rounds each record up, by as much as 63 bytes here. Bodies of 192 to 319 bytes meet every such rounding alike.
for index = 1, 128 do
  pads[index] = ("x"):rep(157 + index)
end

local function total(name)
  return tonumber(moonpost.redis.call("HGET", "{$APP:0}:totals", name)) or 0
end

local function flood(route)
  local sent, senders = 0, {}
  for index = 1, SENDERS do
    senders[index] = moonpost.spawn(function()
      while sent < count do
        sent = sent + 1
        local pad = pads[sent % #pads + 1]
        padding = padding + #pad
        moonpost.send(route, { n = sent, ships = true, pad = pad })
      end
    end)
  end
  for _, task in ipairs(senders) do
    task:join()
  end
end

local COUNTERS = { plain = "done:plain", order = "waiting:order", paid = "done:order", fan = "done:fan" }

local start = moonpost.clock()
for _, route in ipairs { table.unpack(arg, 2) } do
  local goal = total(COUNTERS[route]) + (route == "fan" and 1 or count)
  if route == "fan" then
    moonpost.send(route, { n = count })
  else
    flood(route)
  end
  while total(COUNTERS[route]) < goal do
    moonpost.sleep "5ms"
  end
end
print(moonpost.json.encode {
  seconds = moonpost.clock() - start,
  body = #moonpost.json.encode { n = count // 2, ships = true, pad = "" } + padding / count,
})
