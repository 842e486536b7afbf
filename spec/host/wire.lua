-- AMQP bytes made by hand, so that the codec is checked against something other than itself.

local wire = {}

function wire.frame(type, channel, payload)
  return string.pack(">BI2s4B", type, channel, payload, 0xCE)
end

function wire.method(channel, class, method, fields)
  return wire.frame(1, channel, string.pack(">I2I2", class, method) .. (fields or ""))
end

function wire.deliver(channel, tag)
  return wire.method(channel, 60, 60, string.pack(">s1I8Bs1s1", "consumer", tag, 1, "orders", "order.created"))
end

function wire.header(channel, size, properties)
  return wire.frame(2, channel, string.pack(">I2I2I8", 60, 0, size) .. (properties or "\0\0"))
end

function wire.body(channel, bytes)
  return wire.frame(3, channel, bytes)
end

function wire.ack(channel, tag)
  return wire.method(channel, 60, 80, string.pack(">I8B", tag, 0))
end

-- A table with one field. `value` begins with its kind.
function wire.table(name, value)
  return string.pack(">s4", string.pack("s1", name) .. value)
end

-- A table that is `depth` deep, counting itself.
function wire.nested(depth)
  local parts = {}
  for level = depth - 1, 1, -1 do
    parts[#parts + 1] = string.pack(">I4s1", 7 * level, "k") .. "F"
  end
  return table.concat(parts) .. "\0\0\0\0"
end

-- Properties that have only these headers.
function wire.headers(bytes)
  return "\x20\0" .. bytes
end

function wire.start(properties)
  return wire.method(0, 10, 10, "\0\9" .. properties .. string.pack(">s4s4", "PLAIN", "en_US"))
end

return wire
