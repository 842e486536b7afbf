-- Canaries and rollbacks, with the real command on the virtual clock.

local moonpost = require "moonpost"
local overview = require "moonpost.operations.status"
local shop = require "spec.kit.shop"
local support = require "spec.support"
local verdict = require "moonpost.operations.verdict"

local runs

-- Notes each run, and each commit in the list "ends".
local function handler(version, body)
  return function(msg)
    runs[version] = (runs[version] or 0) + 1
    msg:write("RPUSH", "ends", version .. " " .. msg.id)
    return body and body(msg) or nil
  end
end

local function broken()
  error "boom"
end

local function start(consumer, body)
  return shop.launch { app = shop.app(handler("old", body), consumer, { release = "old" }), workers = 2 }
end

local function new_app(body, consumer, more)
  more = more or {}
  more.release = "new"
  return shop.app(handler("new", body), consumer, more)
end

local sent = 0
local function send(t, count, key)
  t:run(function()
    for _ = 1, count do
      sent = sent + 1
      moonpost.send("order", { number = sent }, { id = sent, key = key and key(sent) })
    end
  end)
  t:drain()
end

local function ends(t, version)
  local ids = {}
  for _, entry in ipairs(t.redis:call("LRANGE", "ends", 0, -1)) do
    ids[#ids + 1] = tonumber(entry:match("^" .. (version or "%a+") .. " (%d+)"))
  end
  return ids
end

local function labels(t)
  local found = {}
  for index, member in ipairs(t.fleet.members) do
    found[index] = member.worker.app.release
  end
  return found
end

local function status(t)
  t:advance "6s"
  return t.fleet:call(1, function(worker)
    return overview.read(worker, 2)
  end)
end

local function assert_only(t, version)
  runs = {}
  send(t, 40)
  assert.same({ [version] = 40 }, runs)
end

local function reaches(t, routing_key)
  return t.broker:route("orders", routing_key)[1] ~= nil
end

local HALF = { share = "50%", span = "20s" }

describe("releases:", function()
  before_each(function()
    runs, sent = {}, 0
  end)

  describe("a canary", function()
    it("runs its share of the attempts on all workers, and is then promoted", function()
      local t = start()
      local canary = t:canary(new_app(), { share = "20%", span = "10s" })
      send(t, 500)
      assert.near(100, runs.new, 30)
      t:advance "9s"
      assert.same({ "running", runs.old, runs.new }, { canary.outcome, canary.old.attempts, canary.new.attempts })
      assert.same({ "old", "old" }, labels(t))
      t:advance "5s"
      assert.same({ "promoted", 500 }, { canary.outcome, #ends(t) })
      assert_only(t, "new")
    end)

    for name, body in pairs {
      raises = broken,
      rejects = function(msg)
        msg:reject "no"
      end,
      ["times out"] = function()
        moonpost.sleep "1h"
      end,
    } do
      it("that " .. name .. " is dropped early, and costs no message an attempt", function()
        local t = start { retry = {}, concurrency = 50, breaker = { failures = 2, cooldown = "1h" } }
        local canary = t:canary(new_app(body, { timeout = "100ms" }))
        send(t, 200)
        t:advance "4s"
        assert.equal("dropped", canary.outcome)
        assert.matches(
          ("failed %d of %d attempts of work, and the old code 0 of"):format(runs.new, runs.new),
          canary.reason
        )
        assert.same({ 200, 0, 0 }, { #ends(t, "old"), #ends(t, "new"), #t:failed() })
        assert_only(t, "old")
      end)
    end

    it("is promoted if both sides fail alike", function()
      local function picky(msg)
        assert(msg.data.number % 4 > 0, "bad order")
      end
      local t = start({ retry = {} }, picky)
      local canary = t:canary(new_app(picky), HALF)
      send(t, 200)
      t:advance "25s"
      assert.same({ "promoted", 50, 50 }, { canary.outcome, canary.old.failures + canary.new.failures, #t:failed() })
    end)

    it("is not promoted on too few messages", function()
      local t = start()
      local canary = t:canary(new_app(), HALF)
      send(t, 60)
      t:advance "25s"
      assert.matches(("too few messages to judge: the new code had %d attempts"):format(runs.new), canary.reason)
      assert_only(t, "old")
    end)

    it("hands its finished steps to the old code, but not a once step that is uncertain", function()
      local charges = {}
      local function charge(msg, stuck)
        msg:step("charge", function()
          charges[msg.id] = (charges[msg.id] or 0) + 1
          return stuck and moonpost.sleep "1h" or true
        end, { once = true })
      end
      local t = start({ concurrency = 50 }, charge)
      local doubtful = 0
      t:canary(
        new_app(function(msg)
          doubtful = doubtful + msg.data.number % 2
          charge(msg, msg.data.number % 2 == 1)
          error "boom"
        end, { timeout = "100ms" }),
        HALF
      )
      send(t, 40)
      t:advance "5s"
      assert.is_true(doubtful > 0 and doubtful < runs.new)
      assert.same({ doubtful, 40 - doubtful }, { #t:failed { error = "uncertain" }, #ends(t) })
      for id = 1, 40 do
        assert.equal(1, charges[tostring(id)])
      end
    end)

    it("keeps an ordered key's order", function()
      local t = start { ordered = true }
      t:canary(
        new_app(function(msg)
          moonpost.sleep "5ms"
          assert(msg.data.number % 3 > 0, "boom")
        end, { ordered = true }),
        HALF
      )
      send(t, 60, function()
        return "one"
      end)
      t:advance "5s"
      assert.is_true(#ends(t, "new") > 0 and #ends(t, "new") < runs.new)
      assert.equal(60, #ends(t))
      for place, id in ipairs(ends(t)) do
        assert.equal(place, id)
      end
    end)

    for name, limit in pairs {
      rate = { rate = { limit = 5, per = "1s" } },
      per_key = { per_key = { rate = { limit = 5, per = "1s" } } },
    } do
      it("keeps within `" .. name .. "` when the old code runs what it has failed", function()
        local t, starts = nil, {}
        local function note()
          starts[#starts + 1] = t.world.now
        end
        t = start(limit, note)
        t:canary(
          new_app(function()
            note()
            error "boom"
          end, limit),
          HALF
        )
        send(t, 20, function()
          return "one"
        end)
        t:advance "20s"
        assert.same({ 20, true }, { #ends(t, "old"), runs.new > 3 })
        for index = 6, #starts do
          assert.is_true(starts[index] - starts[index - 5] > 0.99)
        end
      end)
    end

    it("gives a list that fails to the old code, which alone finds the message at fault", function()
      local function app(version)
        return shop.app(function(msgs)
          runs[version] = (runs[version] or 0) + 1
          for _, msg in ipairs(msgs) do
            msg:write("RPUSH", "ends", version .. " " .. msg.id)
            assert(msg.id ~= "7", "poison")
            if version == "new" then
              msg:reject "no"
              assert(msg.data.number % 10 > 0, "boom")
            end
          end
        end, { batch = { size = 5, wait = "10ms" }, retry = {} })
      end
      local t = shop.launch { app = app "old", workers = 2 }
      local canary = t:canary(app "new", HALF)
      send(t, 200)
      t:advance "5s"
      assert.same({ "dropped", runs.new, runs.new }, { canary.outcome, canary.new.attempts, canary.new.failures })
      assert.same(
        { 199, 1, { "failed", 1 } },
        { #ends(t, "old"), #t:failed(), { table.unpack(shop.outcome(t, 7), 1, 2) } }
      )
    end)

    it("changes the bindings of a queue only when it is promoted", function()
      local t = start { bind = { "order", "was" } }
      local canary = t:canary(new_app(nil, { bind = { "order", "will" } }), HALF)
      send(t, 200)
      t:advance "18s"
      assert.same({ true, false }, { reaches(t, "was"), reaches(t, "will") })
      t:advance "7s"
      assert.same({ "promoted", false, true }, { canary.outcome, reaches(t, "was"), reaches(t, "will") })
      t:rollback()
      assert.same({ true, false }, { reaches(t, "was"), reaches(t, "will") })
    end)

    it("keeps what it sends to a new consumer until the promotion", function()
      local t = start()
      local app = new_app(function(msg)
        msg:send("audit", {})
      end)
      app.routes.audit = { exchange = "audits" }
      app.consumers.auditor = { exchange = "audits", bind = "audit", handler = handler "audit" }
      t:canary(app, HALF)
      send(t, 200)
      assert.same({}, status(t).former_queues)
      assert.is_nil(runs.audit)
      t:advance "20s"
      assert.same({ runs.new, 0 }, { runs.audit, #t:failed() })
    end)

    it("is refused by name for a change that the old code could not stand", function()
      local t = start()
      local rebound = new_app(nil, { bind = { "order.#", "refund" } })
      rebound.routes.refund = { exchange = "orders" }
      for words, app in pairs {
        ["consumers.work: .* new route refund would reach its old handler"] = rebound,
        ["consumers.work: .* only one of the two handlers takes a list"] = new_app(nil, { batch = { size = 2 } }),
        ["queue shop.work: .* other arguments"] = new_app(nil, { arguments = { ["x-max-length"] = 9 } }),
        ["refused it: app.lua: name cannot change"] = new_app(nil, nil, { name = "other" }),
      } do
        assert.matches(words, tostring(select(2, pcall(t.canary, t, app))))
      end
      assert_only(t, "old")
    end)

    it("is refused beside a worker of 0.1, as a rollback is", function()
      local t = start()
      t.fleet:call(1, function(worker)
        worker.control:announce("veteran", { id = "veteran", consumers = {} }, 60)
      end)
      for _, command in ipairs { t.canary, t.rollback } do
        assert.matches("cannot work while veteran runs Moonpost 0.1", tostring(select(2, pcall(command, t))))
      end
    end)

    it("goes on when a process that consumes nothing ends or freezes", function()
      local t = start()
      t.fleet.options.roles = { "producer" }
      local script, frozen = t.fleet:start(3), t.fleet:start(4)
      t:advance "1s"
      local canary = t:canary(new_app(), HALF)
      send(t, 200)
      t.fleet:call(3, function(worker)
        worker:stop()
      end)
      script.machine:kill()
      frozen.machine:pause()
      t:advance "8s"
      frozen.machine:resume()
      t:advance "17s"
      assert.same({ "promoted", { "new", "new", "old", "new" } }, { canary.outcome, labels(t) })
    end)

    it("runs its own tasks, and stops them when it is dropped", function()
      local APP = [[local moonpost = require "moonpost"
        moonpost.timer.every("1s", function() moonpost.state[%q] = (moonpost.state[%q] or 0) + 1 end)
        return { name = "shop" }]]
      local path = support.folder { ["app.lua"] = APP:format("old", "old") } .. "/app.lua"
      local t = shop.launch { app = path }
      support.write(path, APP:format("new", "new"))
      t:canary(nil, { span = "5s" })
      t:advance "10s"
      local ticks = { t.state.old, t.state.new }
      t:advance "10s"
      assert.near(6, ticks[2], 2)
      assert.same({ ticks[1] + 10, ticks[2] }, { t.state.old, t.state.new })
    end)
  end)

  describe("a canary that is disturbed", function()
    local t, canary

    before_each(function()
      t = start()
      canary = t:canary(new_app(), HALF)
      send(t, 200)
    end)

    it("is dropped by the workers if its command dies", function()
      canary.command.machine:kill()
      t:advance "7s"
      assert_only(t, "old")
    end)

    it("is dropped if Redis stays away", function()
      t:down "redis"
      t:advance "8s"
      t:up "redis"
      assert.matches("the workers drop the canary by themselves", canary.reason)
      assert_only(t, "old")
    end)

    it("outlasts a short outage of Redis", function()
      t:down "redis"
      t:advance "1s"
      t:up "redis"
      t:advance "25s"
      assert.equal("promoted", canary.outcome)
    end)

    it("is dropped if a worker dies just before the end, and names its successor", function()
      t:advance "19s"
      t.fleet:crash(t.fleet.members[2])
      t:advance "12s"
      assert.matches("worker%-2.* has stopped, died or frozen", canary.reason)
      assert.same({ "old", "new" }, labels(t))
      local answers = canary.command.result.workers
      assert.same({ true, "it has loaded the new files by itself" }, { answers[1].ok, answers[2].error })
    end)

    it("is dropped if a worker freezes, which runs none of it when it wakes", function()
      t.fleet.members[2].machine:pause()
      t:advance "8s"
      assert.equal("dropped", canary.outcome)
      runs = {}
      send(t, 40)
      t.fleet.members[2].machine:resume()
      t:advance "1s"
      assert.same({ old = 40 }, runs)
    end)

    it("is promoted on a worker that freezes at that moment, when it wakes", function()
      t.world:advance(60, function()
        return t.redis:call("GET", "{shop:0}:reload")
      end, true)
      t.fleet.members[2].machine:pause()
      t:advance "8s"
      assert.same({ "promoted", 1, { "new", "old" } }, { canary.outcome, #canary.command.result.silent, labels(t) })
      t.fleet:deploy(shop.app(broken))
      t.fleet.members[2].machine:resume()
      t:advance "3s"
      assert_only(t, "new")
    end)

    it("goes on beside a worker that starts, without counting it", function()
      t.fleet:start(3)
      t:advance "2s"
      send(t, 90)
      t:advance "25s"
      assert.same({ "promoted", { "new", "new", "new" } }, { canary.outcome, labels(t) })
      assert.near(260, canary.old.attempts + canary.new.attempts, 20)
    end)

    it("is dropped if a worker restarts", function()
      t.fleet:call(2, function(worker)
        worker:stop()
      end)
      t.fleet:crash(t.fleet.members[2])
      t:advance "4s"
      assert.matches("worker%-2.* has stopped, died or frozen", canary.reason)
      assert.same({ 200, { "old", "new" } }, { #ends(t), labels(t) })
    end)

    it("is dropped if a worker of 0.1 joins", function()
      t.fleet:call(1, function(worker)
        worker.control:announce("veteran", { id = "veteran", consumers = {} }, 60)
      end)
      t:advance "4s"
      assert.matches("cannot work while veteran runs Moonpost 0.1", canary.reason)
      assert_only(t, "old")
    end)

    it("keeps a second canary out", function()
      assert.matches("another canary is under way", tostring(select(2, pcall(t.canary, t))))
      t:advance "25s"
      assert.equal("promoted", canary.outcome)
    end)

    it("gives way to a plain reload", function()
      t:reload(shop.app(handler "third"))
      t:advance "30s"
      assert.matches("told to reload", canary.reason)
      assert_only(t, "third")
    end)

    it("is dropped by a rollback", function()
      t:rollback()
      assert_only(t, "old")
      t:advance "30s"
      assert.matches("a rollback has ended it", canary.reason)
    end)
  end)

  describe("a rollback", function()
    local APP = [[return { name = "shop", routes = { order = { exchange = "orders" } },
      consumers = { work = { exchange = "orders", bind = "order", handler = require "work" } } }]]
    local WORK = [[return function(msg) msg:write("RPUSH", "ends", "%s " .. msg.id) end]]

    it("returns to code whose files are gone, and only once", function()
      local folder = support.folder { ["app.lua"] = APP, ["work/init.lua"] = WORK:format "old" }
      local t = shop.launch { app = folder .. "/app.lua", workers = 2 }
      local first = status(t).workers[1].release
      os.remove(folder .. "/work/init.lua")
      support.write(folder .. "/work.lua", WORK:format "new")
      t:reload()
      t:reload() -- The same files again are no further release.
      send(t, 2)
      t:advance "1s"
      t:rollback()
      send(t, 2)
      assert.same({ 2, 2 }, { #ends(t, "new"), #ends(t, "old") })
      local report = status(t).workers[2]
      assert.same({ first, "work/init.lua" }, { report.release, report.changed_file })
      assert.matches("it has no earlier release", tostring(select(2, pcall(t.rollback, t))))
    end)

    it("is refused by a worker that has started since, while the others return", function()
      local t = start()
      t:reload(new_app())
      t.fleet:crash(t.fleet.members[2])
      t:advance "7s"
      assert.matches("worker%-2.* does not have the code of release old%+", tostring(select(2, pcall(t.rollback, t))))
      assert.same({ "old", "new" }, labels(t))
    end)

    it("does not take a worker that has missed the last reload back too far", function()
      local t = start()
      t:reload(new_app())
      t:advance "1s"
      t.fleet:deploy(shop.app(broken, nil, { release = "bad" }))
      assert(t.fleet:call(2, require("moonpost.worker.reload").run))
      t:advance "1s"
      t:rollback()
      assert.is_false((pcall(t.rollback, t)))
      assert.same({ "new", "new" }, labels(t))
    end)
  end)

  describe("the app's health", function()
    local function troubles(t)
      local titles = {}
      for index, trouble in ipairs(status(t).health.troubles) do
        titles[index] = trouble.level .. ": " .. trouble.title
      end
      return titles
    end

    it("tells of changed files, a canary, and mixed releases, until a reload mends them", function()
      local path = support.folder { ["app.lua"] = 'return { name = "shop" }' } .. "/app.lua"
      local t = shop.launch { app = path, workers = 2 }
      assert.same({}, troubles(t))
      support.write(path, 'return { name = "shop", release = "v2" }')
      assert.same({ "warn: The code differs from its files" }, { troubles(t)[2] })
      t:canary()
      assert.same({ "note: A canary is under way" }, troubles(t))
      t.fleet:crash(t.fleet.members[2])
      t:advance "4s"
      assert.same({ "warn: Releases are mixed", "warn: The code differs from its files" }, troubles(t))
      t:reload()
      assert.same({}, troubles(t))
    end)

    it("has a trace say which run was the canary's", function()
      local t = start { trace = true }
      t:canary(new_app(broken), { share = "99%" })
      send(t, 1)
      t:advance "2s"
      local lines = {}
      for index, entry in
        ipairs(t.fleet:call(1, function(worker)
          return worker.timeline:read("1", worker:deadline())
        end))
      do
        lines[index] = entry.event .. " " .. (entry.detail or "")
      end
      local story = "^started attempt 1, canary new%+%x+|excused release new.* boom|started attempt 1|done $"
      assert.matches(story, table.concat(lines, "|"))
    end)
  end)

  describe("the verdict", function()
    local function sides(new_failures, new, old_failures, old)
      return { new = { attempts = new, failures = new_failures }, old = { attempts = old, failures = old_failures } }
    end

    it("is the tail of the hypergeometric distribution", function()
      assert.near(50 * 49 * 48 / (500 * 499 * 498), verdict.chance(sides(3, 50, 0, 450)), 1e-12)
      assert.near(17 / 70, verdict.chance(sides(3, 4, 1, 4)), 1e-12)
      assert.near(0.5, verdict.chance(sides(10000000, 100000000, 90000000, 900000000)), 0.001)
      for _, alike in ipairs { sides(0, 0, 0, 0), sides(0, 50, 9, 450), sides(5, 5, 0, 0), sides(5, 5, 45, 45) } do
        assert.near(1, verdict.chance(alike), 1e-12)
      end
    end)

    it("finds a quiet consumer that is broken beside a busy one that often fails", function()
      local summary = sides(1005, 10005, 9000, 90045)
      summary.consumers = { sides(1000, 10000, 9000, 90000), sides(5, 5, 0, 45) }
      summary.consumers[2].name = "quiet"
      assert.matches("failed 5 of 5 attempts of quiet", verdict.worse(summary))
    end)
  end)
end)
