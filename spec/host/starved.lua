-- Run by moonpost-starved: fails each allocation of one case in turn, and prints how many there were.
--
-- A case must give its right result or say that memory ran out, and must leave no descriptor and no ready id behind.
-- Memory that it leaks is reported at the exit of a build with the sanitizers.

local host = require "moonpost.host"
local native = require "moonpost.native"
local same = require "spec.host.same"
local wire = require "spec.host.wire"

local amqp, json = native.amqp, native.json
local name, folder, written = ...
local server = assert(json.decode(written))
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
  return { assert(native.inflate(zipped:rep(3), 100)), url, native.url_decode(native.url_encode(long .. " ")), texts }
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
    if get ~= host.ready then
      host.ready()
    end
    host.wait(0.001)
  end
end

local CLOSED_PORT = host.system.free_port()

function cases.amqp()
  local socket <close> = host.amqp.connect(1, { host = "127.0.0.1", port = CLOSED_PORT })
  local declared = assert(socket:send(1, "queue.declare", { queue = "q", arguments = { note = long } }))
  socket:ack(1, 1, true)
  socket:heartbeat()
  return { declared, assert(socket:publish(1, "", "q", "\0\0", long:rep(4))) }
end

function cases.redis()
  local socket <close> = host.redis.connect(1, { host = "localhost", port = server.port, tls = server.tls })
  socket:send { "EVAL", "return { ARGV, { err = 'inner' } }", 0, long, 1.5 }
  local function event()
    return socket:next()
  end
  return { await(event), await(event) }
end

cases.tls = cases.redis

function cases.zone()
  local zone <close> = assert(native.zone "Europe/Berlin")
  return { zone:offset(0), zone:offset(1720000000), { native.zone "Nowhere/Special" } }
end

function cases.http()
  local url = assert(native.resolve_url(server.url, "/?header=Connection:close&size=2000"))
  local request = { method = "PUT", url = url, headers = { "Note: " .. long }, body = long, limit = 2000 }
  local exchange <close> = host.http.start(1, request)
  await(host.ready)
  return { assert(exchange:result()) }
end

function cases.mail()
  local inner = { { type = "text/plain", encoding = "base64", headers = "Content-Language: en", content = long } }
  local submission <close> = assert(host.mail.start(1, {
    url = server.url,
    starttls = "off",
    sender = "shop@example.org",
    recipients = { "ann@example.org" },
    headers = { "Date: Thu, 1 Jan 2026 00:00:00 +0000" },
    parts = { { type = "multipart/alternative", parts = inner } },
  }))
  await(host.ready)
  assert(submission:result())
  submission:close()
  return { submission:progress() }
end

-- It ends in the middle of a statement, which the driver then tries to stop.
local function query(driver, placeholder)
  local socket <close> = driver.connect(1, server)
  local function event()
    return socket:next()
  end
  local function run(statement, ...)
    socket:send(statement, table.pack(...), 1 << 20)
    return { await(event) }
  end
  await(event)
  local results = {
    run(("SELECT CONCAT(%s, '') AS text, 1 AS n, NULL AS nothing"):format(placeholder), long .. long),
    run "SELECT 1 AS n UNION ALL SELECT 2",
    run "no such statement",
  }
  socket:send("SELECT 1", { n = 0 }, 100)
  return results
end

function cases.postgres()
  return query(host.sql.postgres, "$1::text")
end

function cases.mysql()
  return query(host.sql.mysql, "?")
end

-- A server that is out of memory can only hang up on its client, or drop the body.
function cases.admin()
  local options = { address = "127.0.0.1", port = 0, connections = 4, seconds = 60, room = 4000 }
  local listener <close>, port = assert(host.admin.listen(1, options))
  local url, headers = "http://127.0.0.1:" .. port, { "Connection: close" }
  local exchange <close> =
    host.http.start(2, { method = "PUT", url = url, headers = headers, body = long, limit = 2000 })
  while await(host.ready) == 1 do
    for arrival in listener.next, listener do
      assert(not arrival.dropped, "not enough memory")
      if arrival.body then
        listener:reply(arrival.ticket, 200, { Seen = arrival.target }, arrival.body)
      else
        listener:admit(arrival.ticket, 2000)
      end
    end
  end
  local status, _, body = exchange:result()
  return { assert(status, "not enough memory"), body }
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
    assert(
      ok or (made >= first and (result:find "not enough memory" or result:find "Out of memory")),
      where .. tostring(result)
    )
    assert(not ok or same(result, expected), where .. "the result is wrong")
    -- A job that was cancelled may have a file open for a moment longer, on its thread.
    local deadline = host.now() + 30
    while descriptors() > open do
      assert(host.now() < deadline, where .. "a descriptor was left open")
      host.wait(0.001)
    end
    assert(not host.ready(), where .. "an id was left ready")
  until made < first
end
print(failures .. " failures")
