-- Sends the numbers up to the one in the file `limit`, and notes each that `send` accepted. It runs until it is stopped.

local journal = require "journal"
local mix = require "mix"
local moonpost = require "moonpost"
local settings = require "settings"

local TASKS = 200

local function read(name)
  local file <close> = io.open(name, "rb")
  return file and file:read "a" or ""
end

local earlier, entries = {}, read "accepted"
for at = 1, #entries, 4 do
  earlier[string.unpack("I4", entries, at)] = true
end

local function offer(number)
  local route = mix.checked(number) and "job.checked" or "job"
  if settings.harsh and mix.anonymous(number) then
    return moonpost.amqp.publish { exchange = "$APP", routing_key = route, body = ('{"number":%d}'):format(number) }
  elseif settings.harsh then
    route = mix.guarded(number) and "guarded" or mix.slow(number) and "slow" or route
  end
  moonpost.send(route, { number = number }, { id = number, delay = mix.delayed(number) and "100ms" or nil })
end

local function send(number)
  while not pcall(offer, number) do
    moonpost.sleep "100ms"
  end
  journal("accepted", string.pack("I4", number))
end

-- While a file of one of these names has text, the neighbour is given such work.
for _, act in ipairs { "spin", "greed" } do
  moonpost.spawn(function()
    while settings.harsh do
      if read(act) ~= "" then
        pcall(moonpost.send, "neighbour", { act = act })
      end
      moonpost.sleep "200ms"
    end
  end)
end

if settings.keys then
  require("keyed").send(read)
  require("orders").send(read)
end

local taken, busy = 0, 0
while true do
  local limit = tonumber(read "limit") or 0
  for _ = 1, taken < limit and TASKS - busy or 0 do
    busy = busy + 1
    moonpost.spawn(function()
      while taken < limit do
        taken = taken + 1
        if not earlier[taken] then
          send(taken)
        elseif taken % 10000 == 0 then
          moonpost.sleep "0ms"
        end
      end
      busy = busy - 1
    end)
  end
  moonpost.sleep "20ms"
end
