-- Run by moonpost-starved: fails each allocation of one case in turn, and prints how many there were.
--
-- A case must give its right result or say that memory ran out, and must leave no descriptor and no ready id behind.
-- Memory that it leaks is reported at the exit of a build with the sanitizers.

local host = require "moonpost.host"
local native = require "moonpost.native"
local same = require "spec.host.same"
local wire = require "spec.host.wire"

local amqp, json = native.amqp, native.json
local name, folder, redis_port = ...
local long = ("x"):rep(2000)

local cases = {}

function cases.json()
  local wide = {}
  for index = 1, 70 do
    wide["k" .. index] = index
  end
  local text = assert(json.encode { wide = wide, list = { 1.5, long, {} } })
  local mended = assert(json.decode('{"a":null,"b":["' .. long .. '\\ud836\\udc00"]}'))
  return { assert(json.decode(text)), json.encode(mended), { json.encode { a = { print } } }, { json.decode "[1" } }
end

function cases.properties()
  local headers = { list = { 1, long, { deep = true } }, price = amqp.typed("D", { 199, 2 }) }
  local bytes = assert(amqp.encode_properties { message_id = long:sub(1, 100), headers = headers })
  local refusal = { amqp.encode_properties { headers = { a = { 1 }, [long] = 1 } } }
  return {
    amqp.decode_properties(bytes, true),
    amqp.peek(bytes),
    amqp.decode_table(amqp.encode_table(headers)),
    refusal,
  }
end

function cases.bytes()
  local zipped = "\31\139\8\0\0\0\0\0\2\3\75\76\74\6\0\194\65\36\53\3\0\0\0"
  local url = assert(native.parse_url "amqps://user:p%40ss@[::1]:5671/vhost?a=b#c")
  local texts = { native.hex(long), native.base64(long), native.sha1(long), native.digest(long), #host.random(2000) }
  return { assert(native.gunzip(zipped:rep(3), 100)), url, native.url_decode(native.url_encode(long .. " ")), texts }
end

local stream = wire.start(wire.nested(3)) .. wire.deliver(1, 1) .. wire.header(1, #long) .. wire.body(1, long)

function cases.frames()
  return { _G.frames(stream .. wire.ack(1, 1), 500) }
end

local function await(get)
  local deadline = host.now() + 30
  while true do
    local first, second = get()
    if first == "closed" then
      error(second, 0)
    elseif first then
      return first, second
    end
    assert(host.now() < deadline, "nothing came")
    host.ready()
    host.wait(0.001)
  end
end

function cases.amqp()
  local socket <close> = host.amqp.connect(1, { host = "127.0.0.1", port = host.system.free_port() })
  local declared = assert(socket:send(1, "queue.declare", { queue = "q", arguments = { note = long } }))
  socket:ack(1, 1, true)
  socket:heartbeat()
  return { declared, assert(socket:publish(1, "", "q", "\0\0", long:rep(4))) }
end

function cases.redis()
  local socket <close> = host.redis.connect(1, { host = "localhost", port = tonumber(redis_port) })
  socket:send { "EVAL", "return { ARGV, { err = 'inner' } }", 0, long, 1.5 }
  local function event()
    return socket:next()
  end
  return { await(event), await(event) }
end

function cases.resolver()
  local lookup <close> = host.resolver.lookup(1, "127.0.0.1")
  return await(function()
    local addresses, reason = lookup:result()
    return assert(addresses or not reason:find "memory", reason) and addresses
  end)
end

function cases.files()
  local watch <close> = host.files.watch(1)
  local signal <close> = host.system.signal(2, "HUP")
  assert(watch:add(folder))
  assert(host.files.make_folder(folder .. "/a/b"))
  local listed = assert(host.files.list(folder .. "/a"))
  assert(host.files.remove(folder .. "/a"))
  return { listed, watch:next(), host.files.absolute(folder), signal ~= nil, host.system.usage().rss > 0 }
end

function cases.process()
  local child <close> = assert(host.process.spawn(1, { argv = { "sh", "-c", "exit $CODE" }, env = { CODE = "7" } }))
  return await(function()
    return child:status()
  end)
end

local function descriptors()
  collectgarbage()
  host.wait(0)
  return #assert(host.files.list "/proc/self/fd")
end

local case = assert(cases[name])
local expected, open, failures = case(), descriptors(), 0
-- Lua asks again after a collection, so it takes two failures to fail one of its allocations.
for _, span in ipairs { 0, 1, math.maxinteger // 2 } do
  local first = 0
  repeat
    first = first + 1
    local made, ok, result = _G.starve(first, first + span, case)
    failures = failures + (ok and 0 or 1)
    local where = ("with allocation %d failing: "):format(first)
    assert(ok or result:find "not enough memory", where .. tostring(result))
    assert(not ok or same(result, expected), where .. "the result is wrong")
    -- A look-up that was cancelled may have a file open for a moment longer, on its thread.
    local deadline = host.now() + 30
    while descriptors() > open do
      assert(host.now() < deadline, where .. "a descriptor was left open")
      host.wait(0.001)
    end
    assert(not host.ready(), where .. "an id was left ready")
  until made < first
end
print(failures .. " failures")
