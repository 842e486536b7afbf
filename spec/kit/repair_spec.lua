local failed_store = require "moonpost.operations.failures"
local guard = require "moonpost.app.guard"
local moonpost = require "moonpost"
local saga = require "spec.kit.saga"
local shop = require "spec.kit.shop"
local spec_writer = require "moonpost.operations.spec_writer"
local support = require "spec.support"
local testing = require "moonpost.testing"
local trace = require "moonpost.operations.trace"

local NO_RETRY = { retry = {} }
-- `{"total":-1}`, gzipped.
local GZIPPED = "\x1F\x8B\x08\x00\x00\x00\x00\x00\x02\x03\xAB\x56\z
  \x2A\xC9\x2F\x49\xCC\x51\xB2\xD2\x35\xAC\x05\x00\x2F\x12\x83\x0A\x0C\x00\x00\x00"

local function with_worker(t, fn)
  return t:run(function()
    return fn(guard.scope().worker)
  end)
end

local function groups(t)
  local counts = {}
  for _, group in
    ipairs(with_worker(t, function(worker)
      return worker.failures:causes()
    end))
  do
    counts[group.error:gsub("^%S+%.lua: ", "")] = group.count
  end
  return counts
end

describe("causes", function()
  it("make three groups of 500 failures", function()
    local CURRENCIES, SLUGS = { "EUR", "USD", "CHF" }, { "blue-shirt", "hat", "über-mug-2", "gift-card" }
    local t = shop.start(function(msg)
      local n = msg.data.n
      if n % 3 == 0 then
        local amounts = { tostring(n), ("%.2f"):format(n / 7), ("$%d,%03d.04"):format(1 + n % 9, n) }
        error(("card of cus_%x declined for %s %s"):format(n * 7919, amounts[1 + n % 4 % 3], CURRENCIES[1 + n % 5 % 3]))
      elseif n % 3 == 1 then
        error(("GET https://shop.example/p/%s?order=%d returned 503"):format(SLUGS[1 + n % 4], n))
      end
      local coupon = string.char(65 + n % 26, 65 + n % 23, 65 + n % 19):rep(2)
      msg:reject(("coupon %s of order %d ended on %s"):format(coupon, n, os.date("!%a, %d %b %Y %X", n * 99991)))
    end, NO_RETRY)
    t:run(function()
      for n = 1, 500 do
        moonpost.send("order", { n = n })
      end
    end)
    t:advance "1s"
    assert.same({
      ["card of # declined for #"] = 166,
      ["GET shop.example returned 503"] = 167,
      ["rejected: coupon # of order # ended on #"] = 167,
    }, groups(t))
  end)

  it("go by an error's code and status, or by the name that the handler gives", function()
    local t = shop.start(function(msg)
      local data = msg.data
      if data.reject then
        msg:reject(data)
      elseif data.retry then
        msg:retry("1s", data)
      elseif data.returned then
        return nil, data
      end
      error(data)
    end, NO_RETRY)
    for _, data in ipairs {
      { message = "no", code = "bank", status = 402 },
      { message = "no", code = "bank", status = 409 },
      { message = "no", sqlstate = "23505" },
      { message = "Ada is broke", cause = "plan 2 is unpaid" },
      { message = "so is Bo", cause = "plan 2 is unpaid", reject = true },
      { message = "and Cy", cause = "plan 2 is unpaid", retry = true },
      { message = "and Di", cause = "plan 2 is unpaid", returned = true },
    } do
      t:send("order", data)
    end
    t:advance "1s"
    local expected = { ["no [bank 402]"] = 1, ["no [bank 409]"] = 1, ["no [23505]"] = 1, ["plan 2 is unpaid"] = 4 }
    assert.same(expected, groups(t))
  end)
end)

describe("a failure record", function()
  local handler = load(
    'local function charge()\n error "no"\n end\n\z
    return function(msg)\n msg:step("charge", function()\n charge()\n end)\n end',
    "@pay.lua"
  )()

  it("keeps the stack and the release, although the worker dies before its notice", function()
    local t = shop.start(handler, NO_RETRY, { release = "v7" })
    t.broker.fate = function(message)
      return message.routing_key == "shop.failed" and "purge" or nil
    end
    t:send("order", {}, { id = "a" })
    t:drain()
    t.broker.fate = nil
    t:reload(shop.app(handler, NO_RETRY, { release = "v8" }))
    assert.same({}, t:failed())
    t:send("order", {}, { id = "a" })
    t:drain()
    local seen = with_worker(t, function(worker)
      return trace.read(worker, "a")
    end)
    for _, failure in ipairs { t:failed()[1], seen.consumers[1] } do
      assert.same({ "pay.lua:2", "pay.lua:6", "pay.lua:5" }, failure.stack)
      assert.matches("^v7%+", failure.release)
    end
    t:replay("work", "a")
    t:drain()
    assert.matches("^v8%+", t:failed()[1].release)
  end)
end)

describe("a replay with a corrected body", function()
  local function start(consumer, more)
    local seen = { charges = 0 }
    consumer = consumer or {}
    consumer.retry = {}
    local t = shop.start(function(msg)
      msg:step("charge", function()
        seen.charges = seen.charges + 1
      end)
      assert(msg.data.total > 0, "a negative total")
      seen.data = msg.data
    end, consumer, more)
    return t, seen
  end

  local function refuses(t, body, words, owner)
    assert.error_matches(function()
      t:replay(owner or "work", "a", { body = body })
    end, words)
    local failure = t:failed()[1]
    assert.same({ "failed", 0 }, { failure.status, failure.round })
    assert.is_nil(failure.replacement)
  end

  it("keeps the finished steps and the original, through an edit that fails too", function()
    local t, seen = start()
    t:send("order", { total = -1 }, { id = "a" })
    t:drain()
    t:replay("work", "a", { body = '{"total": -2}' })
    t:drain()
    assert.same({ -1, -2 }, { t:failed()[1].data.total, t:failed()[1].replacement.data.total })
    t:replay("work", "a", { body = '\xEF\xBB\xBF{"total": 3}\r\n' })
    t:drain()
    assert.same({ charges = 1, data = { total = 3 } }, seen)
    local failure = t:failed({ status = "success" })[1]
    assert.same({ -1, 3, 0 }, { failure.data.total, failure.replacement.data.total, failure.resends })
  end)

  it("is refused for what the consumer could not read, and then changes nothing", function()
    local t = start({
      validate = function(data)
        return data.total ~= nil, "it has no total"
      end,
    }, { limits = { body = "1KiB" } })
    t:send("order", { total = -1 }, { id = "a" })
    t:drain()
    refuses(t, '{"total": 1,}', "the new body is refused: the body is not JSON")
    refuses(t, "{}", "refused: it has no total")
    refuses(t, "", "it is empty")
    refuses(t, '{"total": 1, "to": "Zo\xEB"}', "not UTF%-8")
    refuses(t, "\xFF\xFE{\0}\0", "UTF%-16")
    refuses(t, (" "):rep(1024) .. '{"total": 1}', "limits.body")
  end)

  it("goes through the consumer's `decode`", function()
    local t, seen = start {
      decode = function(msg)
        return { total = tonumber(msg.content:match "^total=(.*)") or error("there is no total", 0) }
      end,
    }
    t:send("order", "total=-1", { id = "a" })
    t:drain()
    refuses(t, "sum=1", "`decode` failed: there is no total")
    t:replay("work", "a", { body = "total=1" })
    t:drain()
    assert.same({ total = 1 }, seen.data)
  end)

  it("need not be JSON for a handler that reads the bytes", function()
    local t = shop.start(function(msg)
      assert(msg.body == "a;b")
    end, NO_RETRY)
    t:send("order", "a,b", { id = "a" })
    t:drain()
    t:replay("work", "a", { body = "a;b" })
    t:drain()
    assert.equal("done", t:outcome("work", "a").status)
  end)

  it("is plain UTF-8, whatever the old body was labelled", function()
    local t, seen = start()
    local labels = { content_encoding = "gzip", content_type = "application/json; charset=ISO-8859-1" }
    t:publish { exchange = "orders", routing_key = "order", id = "a", body = GZIPPED, properties = labels }
    t:drain()
    assert.matches("a negative total", t:failed()[1].error)
    t:replay("work", "a", { body = '{"total": 1, "to": "Zoë"}' })
    t:drain()
    assert.same({ total = 1, to = "Zoë" }, seen.data)
  end)

  it("cannot change the id by which its steps are found, or its key", function()
    local function field(name)
      return function(msg)
        return msg.data[name]
      end
    end
    local t, seen = start { id = field "id", key = field "key", ordered = true }
    t:send("order", { id = "a", key = "K", total = -1 })
    t:send("order", { id = "b", key = "K", total = 2 })
    t:advance "5s"
    refuses(t, '{"id": "c", "key": "K", "total": 1}', 'its id would be "c"')
    refuses(t, '{"key": "K", "total": 1}', "`id` function failed")
    refuses(t, '{"id": "a", "key": "L", "total": 1}', 'would have key "L"')
    t:replay("work", "a", { body = '{"id": "a", "key": "K", "total": 1}' })
    t:advance "5s"
    assert.same({ 2, "b", "done" }, { seen.charges, seen.data.id, t:outcome("work", "a").status })
  end)

  it("can give an id to a message that failed for the lack of one", function()
    local t = start {
      id = function(msg)
        return msg.data.id
      end,
    }
    t:send("order", { total = 1 }, { id = "a" })
    t:drain()
    t:replay("work", "a", { body = '{"id": "b", "total": 1}' })
    t:drain()
    assert.same({ "done", {} }, { t:outcome("work", "b").status, t:failed() })
  end)

  it("is refused while another replay is on its way, or once another body has come", function()
    local t = start()
    t:send("order", { total = -1 }, { id = "a" })
    t:drain()
    local stale = t:failed()[1]
    t:send("order", { total = -2 }, { id = "a" })
    t:advance "1s"
    local _, err = with_worker(t, function(worker)
      return failed_store.replay(worker, stale, nil, false, '{"total": 1}')
    end)
    assert.same({ "conflict", -2 }, { err.code, t:failed()[1].replacement.data.total })
    t.redis:call("SADD", "{shop:0}:paused", "work")
    t:advance "3s"
    t:replay("work", "a")
    assert.error_matches(function()
      t:replay("work", "a", { body = '{"total": 1}' })
    end, "is being replayed")
  end)

  it("sends a failed send anew, if its route takes the data", function()
    local function validate(data)
      return data.total ~= nil, "it has no total"
    end
    local t = start({}, { routes = { stray = { exchange = "orders", retry = {}, validate = validate } } })
    t:send("stray", { total = 1 }, { id = "a" })
    t:advance "1s"
    refuses(t, "{}", "it has no total", "stray")
    t:stand_in "stray"
    t:replay("stray", "a", { body = '{"total":2}' })
    t:advance "1s"
    assert.same({ '{"total":2}', {} }, { t:sent("stray")[1].body, t:failed() })
  end)
end)

describe("the spec for a failure", function()
  local function written(t)
    local records = t:failed()
    return with_worker(t, function(worker)
      return spec_writer.write(worker, records)
    end)
  end

  -- Runs it on an app, with no globals but those that it should need. Returns the error of its first case.
  local function run(source, app)
    local function start(options)
      assert.equal("app.lua", options.app)
      options.app = app
      return testing.start(options)
    end
    local env, cases = { assert = assert, finally = support.cleanup }, {}
    function env.require(name)
      return name == "moonpost" and moonpost or assert(name == "moonpost.testing") and { start = start }
    end
    function env.it(_, case)
      cases[#cases + 1] = case
    end
    assert(load(source, "=written", "t", env))()
    assert.equal(1, #cases)
    local ok, err = pcall(cases[1])
    return not ok and tostring(type(err) == "table" and err.message or err) or nil
  end

  it("answers the waits that its message had passed", function()
    local function app(mended)
      return saga.app(
        function(msg)
          local paid = msg:wait("payment", { event = "paid", key = 7 })
          local late = msg:wait("refund", { event = "cancelled", key = 7, timeout = "1m" })
          local packed = msg:gather("pack", "item", { 1, 2 })
          msg:sleep("rest", "1d")
          local seen =
            { paid.id, paid.data.total, paid.headers.bank, tostring(late), packed.results[1], packed.errors[2] }
          assert(mended, table.concat(seen, " "))
        end,
        NO_RETRY,
        nil,
        function(msg)
          return msg.data == 2 and msg:reject "broken" or msg:reply "boxed"
        end
      )
    end
    local t = shop.launch { app = app(false) }
    t:send("order", {})
    t:send("paid", { order = 7, total = 25 }, { id = "p1", headers = { bank = "north" } })
    t:advance "2d"
    t:discard("item", t:failed()[1].id)
    local source = written(t)
    assert.matches("p1 25 north nil boxed .*rejected: broken", run(source, app(false)))
    assert.is_nil(run(source, app(true)))
  end)

  it("meets an undo that has failed, and passes once that is mended", function()
    local function app(mended)
      return shop.app(function(msg)
        msg:step("book", function() end, {
          undo = function()
            assert(mended, "the hotel is closed")
          end,
        })
        msg:sleep("think", "1d")
      end, NO_RETRY)
    end
    local t = shop.launch { app = app(false) }
    saga.order(t, "A")
    t:cancel("work", "A", { undo = true })
    t:advance "1s"
    local source = written(t)
    assert.matches("the hotel is closed", run(source, app(false)))
    assert.is_nil(run(source, app(true)))
  end)

  for name, keys in pairs {
    plain = {},
    ordered = { ordered = true },
    named = {
      id = function(msg)
        return "order-" .. msg.data.number
      end,
    },
    batch = { batch = { size = 5, wait = "2s" } },
  } do
    it("fails as the message did and passes once the handler is mended, with a consumer that is " .. name, function()
      local charges = 0
      local function app(mended)
        local function handle(msg)
          local charge = msg:step("charge", function()
            charges = charges + 1
            return { id = "ch_" .. charges }
          end)
          moonpost.sleep "3s"
          assert(mended or msg.data.address, ("%s of key %s has no address"):format(charge.id, msg.key))
        end
        return shop.app(function(given)
          return handle(keys.batch and given[1] or given)
        end, keys)
      end
      local t = shop.launch { app = app(false) }
      t:publish { exchange = "orders", routing_key = "order.paid", data = { number = 7 }, key = "K" }
      t:advance "5m"
      local source, reason = written(t), t:failed()[1].error
      assert.matches("ch_1 of key K has no address", reason)
      assert.matches(reason, run(source, app(false)), 1, true)
      assert.is_nil(run(source, app(true)))
      assert.equal(1, charges)
    end)
  end

  it("holds the exact message as text, whatever is in it", function()
    local ODD = "]]]==] \"' \\\n--[[\r\nend) os.exit(3) %s \0001 \27[2J \xFF \u{85} \u{202E} é\\"
    local every_byte = {}
    for byte = 0, 255 do
      every_byte[byte + 1] = string.char(byte)
    end
    local seen = {}
    local app = shop.app(function(msg)
      local result = msg:step(ODD:gsub("[%c\xFF]", ""), function()
        return { run = #seen, big = math.maxinteger, text = ODD:gsub("\xFF", ""), none = moonpost.json.array {} }
      end)
      seen[#seen + 1] = { msg.id, msg.routing_key, msg.body, msg.properties, moonpost.json.encode(result) }
      error(ODD)
    end, NO_RETRY)
    local t = shop.launch { app = app }
    local numbers = { math.mininteger, 0.1 + 0.2, 2.0, moonpost.json.null }
    t:publish {
      exchange = "orders",
      routing_key = "order." .. ODD,
      id = ODD,
      body = ODD .. table.concat(every_byte),
      headers = { [ODD:gsub("%z", "")] = ODD, ["end"] = numbers, body = { id = false }, none = moonpost.json.array {} },
      properties = { correlation_id = ODD, timestamp = 7 },
    }
    t:drain()
    local source = written(t)
    assert.is_true(utf8.len(source) and not source:find "[^\n%C]" and not source:find "\u{202E}", source)
    assert.matches("os.exit", run(source, app), 1, true)
    assert.same(seen[1], seen[2])
    assert.equal("float", math.type(seen[2][4].headers["end"][3]))
  end)

  it("runs at the time of the failure", function()
    local app = shop.app(function()
      assert(os.date("!%m-%d", math.floor(moonpost.time())) ~= "02-29", "no such day")
    end, NO_RETRY)
    local t = shop.launch { app = app, time = 1961668800 }
    t:send("order", {})
    t:drain()
    assert.matches("no such day", run(written(t), app))
  end)

  it("is refused for a send", function()
    local t = shop.start(error, {}, { routes = { stray = { exchange = "orders", retry = {} } } })
    t:send("stray", {})
    t:advance "1s"
    assert.error_matches(function()
      written(t)
    end, "no handler has failed")
  end)
end)
