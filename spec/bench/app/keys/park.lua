-- Parks COUNT messages in the lines of KEYS keys, as the queue's reader would. Going through the broker takes far longer.

local Parked = require "moonpost.message.parked"
local guard = require "moonpost.app.guard"
local identity = require "moonpost.message.identity"
local moonpost = require "moonpost"

local count, keys, lines = math.tointeger(arg[1]), math.tointeger(arg[2]), guard.scope().worker.lines
local body = moonpost.json.encode { n = 0, pad = ("x"):rep(236) }

for first = 1, count, 500 do
  local parkings = {}
  for n = first, math.min(first + 499, count) do
    local id = "parked-" .. n
    local digest = identity.of("job", id)
    local record = Parked.write { routing_key = "job", id = id, digest = digest, properties = "\0\0", body = body }
    parkings[#parkings + 1] = { name = digest, key = "p" .. n % keys, round = 0, record = record }
  end
  assert(not lines:add("work", parkings))
end
