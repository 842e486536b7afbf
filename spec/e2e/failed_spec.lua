local Shop = require "spec.e2e.shop"
local support = require "spec.support"

describe("the failed store", function()
  it("takes a message whose retries are used up, and a replay gives it fresh attempts", function()
    local parts = {
      consumer = 'retry = { "20ms" }',
      handler = 'error "broken"',
      app = 'on_failed = function(failure) redis("RPUSH", "$APP:told", failure.id .. " " .. failure.consumer) end',
    }
    local shop = Shop.new(parts)
    local worker = shop:start()
    shop:send "a"
    shop:failures(1)
    shop:expect("told", { "a work" })
    shop:finish(worker)
    local listed = shop:json("failed", "list", "--json")[1]
    assert.same({ "a", "work", "consume", "failed" }, { listed.id, listed.consumer, listed.stage, listed.status })
    assert.matches("a +work +consume +failed .*broken", shop:ok("failed", "list").stdout)
    assert.matches("attempt 1 .*broken.*attempt 2 .*broken", shop:ok("failed", "show", "a").stdout)

    parts.handler = 'assert(msg.attempt == 2, "mended, but for its first attempt")'
    shop:edit(parts)
    assert.equal("replayed 1 record\n", shop:ok("failed", "replay", "a").stdout)
    shop:failures(1, "replaying")
    worker = shop:start()
    shop:failures(1, "success")
    shop:finish(worker)
    shop:expect("runs", { "a", "a", "a", "a" })
    shop:expect("done", { "a" })
    assert.equal(1, shop:run("failed", "replay", "a").status)
  end)

  it("shows where a failure was raised, writes its spec, and replays it with a corrected body", function()
    local shop = Shop.new { handler = 'if not msg.data.town then msg:reject "no town" end' }
    shop:start()
    shop:send "a"
    shop:failures(1)
    local shown = shop:ok("failed", "show", "a").stdout
    assert.matches(shop:json("status", "--json").workers[1].release, shown, 1, true)
    assert.matches("[Ss]tack.*%.lua:%d+", shown)
    shop:write("spec/a_spec.lua", shop:ok("failed", "spec", "a").stdout)
    assert.matches("rejected: no town", shop:run("test").stdout)

    local refused = shop:run("failed", "replay", "a", "--body", shop:write("torn.json", '{"town":'))
    assert.equal(1, refused.status)
    assert.matches("the new body is refused", refused.stderr)
    shop:ok("failed", "replay", "a", "--body", shop:write("whole.json", '{"town":"Ulm"}'))
    shop:failures(1, "success")
    local record = shop:json("failed", "show", "a", "--json")[1]
    assert.same({ town = "Ulm" }, record.replacement.data)
    assert.is_nil(record.data.town)
  end)

  it("keeps a record for each consumer, and filters, replays and discards them apart", function()
    local shop = Shop.new {
      handler = 'if redis("EXISTS", "$APP:released") == 0 then msg:reject("fault " .. msg.id) end',
      consumers = [[other = { exchange = "$APP", bind = "job", handler = function(msg)
        redis("RPUSH", "$APP:other", msg.id)
        msg:reject "never"
      end }]],
    }
    shop:start()
    shop:send "a"
    shop:send "b"
    shop:failures(4)
    local function count(...)
      return #shop:json("failed", "list", "--json", ...)
    end
    assert.same({ 2, 1 }, { count("--consumer", "work"), count("--error", "fault b") })
    assert.same({ 4, 0 }, { count("--since", "1h"), count("--since", "2999-01-01") })
    assert.equal(4, shop:json("failed", "discard", "--all", "--dry-run", "--json").discarded)
    assert.equal(4, count())

    shop:release()
    assert.equal(2, shop:json("failed", "replay", "--all", "--consumer", "work", "--json").replayed)
    shop:failures(2, "success")
    shop:expect("done", { "a", "b" })
    shop:expect("other", { "a", "b" })
    shop:ok("failed", "discard", "a", "--consumer", "other")
    assert.equal("b", shop:failures(1)[1].id)
    assert.equal(1, shop:run("failed", "show", "unheard-of").status)
    assert.equal(2, shop:run("failed", "discard").status)
  end)

  it("records a staged write that Redis refuses, and lets the others stand", function()
    local shop = Shop.new { handler = 'msg:write("INCR", "$APP:runs")' }
    shop:start()
    shop:send "a"
    local failure = shop:failures(1)[1]
    assert.equal("write", failure.stage)
    assert.matches("WRONGTYPE", failure.error)
    shop:expect("done", { "a" })
  end)

  describe("given bad input", function()
    it("keeps two messages with no properties and one body apart", function()
      local shop = Shop.new { consumer = 'retry = { "20ms", "20ms" }', handler = 'error "boom"' }
      local worker = shop:start()
      shop:publish "same"
      shop:publish "same"
      local failures = shop:failures(2)
      shop:finish(worker)
      assert.not_equal(failures[1].id, failures[2].id)
      assert.same({ "same", "same" }, { failures[1].body, failures[2].body })
      assert.equal(6, #shop:list "runs")
    end)

    it("keeps the exact bytes of a body that will not decode or is past a limit, and the queue moves on", function()
      local shop = Shop.new { handler = "return msg.data", app = "limits = { body = 1000 }" }
      local worker = shop:start()
      local bodies = { "", '{"a":', '"\xff\xfe"', ("["):rep(65) .. ("]"):rep(65), ('"%s"'):format(("x"):rep(1000)) }
      for index, body in ipairs(bodies) do
        shop:publish(body, { message_id = tostring(index), content_type = "application/json" })
      end
      shop:send "good"
      local reasons = { "JSON", "JSON", "UTF%-8", "64", "limit" }
      for index, failure in ipairs(shop:failures(#bodies)) do
        assert.matches(reasons[index], failure.error)
        assert.equal(index == 3 and "Iv/+Ig==" or bodies[index], failure.body or failure.body_base64)
      end
      shop:expect("done", { "good" })
      shop:finish(worker)
    end)

    it("takes an error value of any type or size", function()
      local shop = Shop.new {
        consumer = "retry = {}",
        handler = [[
          local hostile = setmetatable({}, { __tostring = function() error "again" end })
          local cycle = {}
          cycle.self = cycle
          local values = { ("x"):rep(1 << 20), { code = 7 }, hostile, cycle, print, "\xff\0\27[2J", false }
          if msg.id ~= "good" then error(values[tonumber(msg.id)]) end
        ]],
      }
      local worker = shop:start()
      shop:ok("send", "job", "--id-field", "n", { input = select(2, Shop.numbered(8)) })
      local failures = shop:failures(8)
      for _, failure in ipairs(failures) do
        assert.is_true(#failure.error > 0 and #failure.error < 10000, failure.id)
      end
      assert.matches("xxx.*cut from", failures[1].error)
      assert.matches("7", failures[2].error)
      shop:send "good"
      shop:expect("done", { "good" })
      shop:finish(worker)
      assert.not_matches("\27", worker:log())
      assert.not_matches("link=", worker:log())
    end)

    it("stores a message whose id is too long", function()
      local shop = Shop.new()
      shop:start()
      shop:publish("{}", { headers = { spring_returned_message_correlation = ("i"):rep(300) } })
      assert.matches("255", shop:failures(1)[1].error)
      support.eventually(function()
        return shop:status().consumers[1].failed == 1
      end)
    end)
  end)
end)
