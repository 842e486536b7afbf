local new_probe = require "spec.faults.probe"
local support = require "spec.support"

describe("a worker", function()
  it("that one message kills every time ends up without it, and with all its neighbours done", function()
    local probe = new_probe { consumer = 'lease = "300ms",' }
    probe.app:ok "declare"
    local neighbours = {}
    for index = 1, 10 do
      neighbours[index] = "n" .. index
      probe:publish(neighbours[index], '{"nap":"60ms"}')
      if index == 5 then
        probe:publish("poison", '{"die":true}')
      end
    end
    local worker = probe.app:spawn "run"
    local failures = support.eventually(function()
      worker = worker:status() and probe.app:spawn "run" or worker
      return worker:log():find "failed for good" and probe:failures()[1] and probe:failures()
    end, "a failure", 60)
    probe:await_commits(table.unpack(neighbours))
    assert.same({ 1, "poison", 5 }, { #probe:failures(), failures[1].id, probe:runs "poison" })
    assert.matches("died or stalled 5 times", failures[1].error)
  end)

  it("that pauses past its lease while another finishes does not commit again", function()
    local probe = new_probe { consumer = 'lease = "500ms",' }
    local paused = probe.app:start("--log-level", "debug")
    probe:publish("one", '{"hold":"gate"}')
    probe:await_runs(1)
    paused:signal "STOP"
    local other = probe:start { HASTY = "1" }
    -- The broker shares copies out in turn, so one of two reaches the worker that runs.
    probe:publish("one", '{"hold":"gate"}')
    probe:publish("one", '{"hold":"gate"}')
    probe:await_commits "one"
    probe:let_go "gate"
    paused:signal "CONT"
    paused:await "dropped as a duplicate[^\n]*attempt=1"
    assert.equal(0, paused:stop())
    probe:finish(other)
    assert.same({ { one = 1 }, 2 }, { probe:commits(), probe:runs() })
  end)

  it("sets a corrupt outbox record aside with its bytes, and sends the others", function()
    local probe, redis = new_probe(), support.redis()
    local outbox = ("{%s:0}:outbox"):format(probe.name)
    probe.app:exec [[for id = 1, 4 do moonpost.send("job", {}, { id = id, delay = "1h" }) end]]
    local tokens = redis("ZRANGE", outbox .. ":due", 0, -1)
    local damaged = { "not a record", redis("HGET", outbox, tokens[2]):sub(1, 7) }
    redis("HSET", outbox, "a corrupt record", damaged[1], "a cut-off record", damaged[2])
    for _, token in ipairs { "a corrupt record", "a cut-off record", table.unpack(tokens) } do
      redis("ZADD", outbox .. ":due", 0, token)
    end
    probe:start()
    probe:await_commits(1, 2, 3, 4)
    support.eventually(function()
      assert.same({ 2, 0 }, { #probe:failures(), redis("HLEN", outbox) })
    end)
    local shown = ""
    for _, failure in ipairs(probe:failures()) do
      assert.equal("publish", failure.stage)
      shown = shown .. probe.app:ok("failed", "show", failure.id).stdout
    end
    assert.matches("not a record", shown)
  end)

  it("whose on_failed raises keeps the record, goes on with the next, and calls it again", function()
    local probe = new_probe {
      app = [[
        on_failed = function(failure)
          if failure.id == "bad" and not os.rename("mended", "mended") then error "the mirror is broken" end
          moonpost.log.info("mirrored " .. failure.id)
        end,
      ]],
    }
    local worker = probe:start()
    probe:publish("bad", '{"reject":true}')
    worker:await "on_failed failed: [^\n]*the mirror is broken"
    probe:let_go "mended"
    probe:publish("next", '{"reject":true}')
    worker:await "mirrored next"
    worker:await "mirrored bad"
    assert.equal(2, #probe:failures())
  end)
end)
