-- The file that holds what the release left in RabbitMQ, Redis and PostgreSQL: its format, and loading it into servers.

local json = require("moonpost.native").json
local support = require "spec.support"

local fixture = { PATH = "spec/upgrade/release-0.1.0.txt" }

local HEADER = [[
# What Moonpost 0.1.0 stored and queued for the app in shop.lua. `./dev upgrade --record` wrote this; do not edit it.
#
# Each line is one call, with a tab between its words. %XX is a byte. $APP is the app's name, which has 13 bytes.
# ${now-250} is a time in Unix milliseconds, counted from the moment at which the file is loaded.
]]
local NAME_BYTES, HOUR = 13, 3600 * 1000

-- Leases and due times are counted from now, so that the data is as fresh on any day as when it was recorded.
local function relative(digits, now)
  for first = 1, #digits - 12 do
    local offset = tonumber(digits:sub(first, first + 12)) - now
    if math.abs(offset) < HOUR then
      return ("%s${now%+d}%s"):format(digits:sub(1, first - 1), offset, digits:sub(first + 13))
    end
  end
end

-- `calls` are lists of words, each beginning with a name in LOAD. `now` is in Unix milliseconds.
function fixture.write(calls, name, now)
  assert(#name == NAME_BYTES)
  local lines = { HEADER }
  for _, call in ipairs(calls) do
    local words = {}
    for index, word in ipairs(call) do
      words[index] = tostring(word)
        :gsub("[%c%%$\128-\255]", function(byte)
          return ("%%%02X"):format(byte:byte())
        end)
        :gsub(name, "$APP")
        :gsub("%d+", function(digits)
          return relative(digits, now)
        end)
    end
    lines[#lines + 1] = table.concat(words, "\t")
  end
  support.write(fixture.PATH, table.concat(lines, "\n") .. "\n")
end

local LOAD = {}

function LOAD.exchange(shop, name, kind)
  shop.amqp:call("exchange.declare", { exchange = name, type = kind, durable = true })
end

function LOAD.queue(shop, name, arguments)
  shop.amqp:call("queue.declare", { queue = name, durable = true, arguments = assert(json.decode(arguments)) })
end

function LOAD.binding(shop, exchange, queue, pattern)
  shop.amqp:call("queue.bind", { exchange = exchange, queue = queue, routing_key = pattern })
end

function LOAD.message(shop, exchange, routing_key, properties, body)
  assert(shop.amqp:publish(exchange, routing_key, body, assert(json.decode(properties))), "no queue took a message")
end

function LOAD.redis(shop, ...)
  shop.redis(...)
end

function LOAD.sql(shop, statement)
  shop.database:query(statement)
end

function fixture.load(shop)
  -- Stored records give the length of each name that they hold.
  assert(#shop.name == NAME_BYTES, "the app's name must be as long as the recorded one")
  local now = os.time() * 1000
  for line in io.lines(fixture.PATH) do
    local words = {}
    for word in line:gsub("\r$", ""):gsub("^#.*", ""):gsub(".$", "%0\t"):gmatch "([^\t]*)\t" do
      words[#words + 1] = shop.app
        :expand(word)
        :gsub("%${now([+-]%d+)}", function(offset)
          return now + tonumber(offset)
        end)
        :gsub("%%(%x%x)", function(hex)
          return string.char(tonumber(hex, 16))
        end)
    end
    if words[1] then
      LOAD[words[1]](shop, table.unpack(words, 2))
    end
  end
end

return fixture
