-- What would be dropped in silence shows in the log, the commands and the HTTP side of a real worker.

local Notice = require "moonpost.message.notice"
local Shop = require "spec.e2e.shop"
local admin = require "spec.support.admin"
local identity = require "moonpost.message.identity"
local native = require "moonpost.native"
local support = require "spec.support"

local function start(shop)
  local worker = shop:spawn("run", { env = { MOONPOST_ADMIN = "127.0.0.1:0", MOONPOST_REVIEW_INTERVAL = "100ms" } })
  local url = worker:await "http://127%.0%.0%.1:%d+"
  worker:await "%f[%w]ready%f[%W]"
  return worker, function(path)
    return (select(2, admin.http("GET", url .. path)))
  end
end

describe("a worker on real servers", function()
  it("reports the retries of a purged wait queue, and frees them when their time is over", function()
    local shop = Shop.new { consumer = 'retry = { "1h" }', handler = 'error "broken"' }
    local worker, get = start(shop)
    local wait_queue, prefix = shop.name .. ".work.wait.1h", ("{%s:0}:"):format(shop.name)
    shop:ok("send", "job", "--id-field", "n", { input = select(2, Shop.numbered(20)) })
    -- The purge of a queue that is still being made would crash the broker's channel.
    support.eventually(function()
      assert.equal(20, (shop.broker:depth(wait_queue)))
    end)
    assert.equal(20, shop.broker:call("queue.purge", { queue = wait_queue }).message_count)
    local digests = shop.redis("HKEYS", prefix .. "claims:work")
    for _, digest in ipairs(digests) do
      shop.redis("HSET", prefix .. "claims:work", digest, ("-"):rep(16) .. "0000000000000 0 1 0 1 0") -- Long overdue.
    end
    worker:await "a retry never came back[^\n]*broken"
    support.eventually(function()
      assert.matches('retries_lost{[^\n]*"work"} 20', get "/metrics")
    end)
    assert.matches("20 never came back", shop:ok("status").stdout)
    assert.matches("20 retries of consumer work never came back", shop:run("doctor").stdout)
    assert.matches("work +lost", shop:ok("trace", "7").stdout)

    for _, digest in ipairs(digests) do
      shop.redis("HSET", prefix .. "lost:work", digest, 2)
    end
    support.eventually(function()
      assert.equal(0, shop.redis("EXISTS", prefix .. "claims:work", prefix .. "lost:work"))
    end)
    assert.same({}, shop.redis("KEYS", prefix .. "notes:*"))
    shop:finish(worker)
  end)

  it("shows the resend of a failed id, and replays its new body", function()
    local shop = Shop.new { handler = 'if not msg.data.total then msg:reject "no total" end' }
    local worker, get = start(shop)
    shop:send("42", '{"totl":1}')
    local ref = shop:failures(1)[1].ref
    shop:send("42", '{"total":1}')
    worker:await "sent again[^\n]*new body"
    assert.matches('body +{"totl":1}.*new body +{"total":1}', shop:ok("failed", "show", "42").stdout)
    assert.matches("1 sent again", shop:ok("status").stdout)
    assert.matches("1 failed ids were sent again", shop:run("doctor").stdout)
    support.eventually(function()
      assert.matches("failures_resent{[^\n]*} 1", get "/metrics")
    end)
    assert.equal('{"total":1}', get("/api/failures/" .. ref).replacement.body)
    assert.equal('{"total":1}', get("/api/failures/" .. ref .. "/body?which=replacement"))
    shop:ok("failed", "replay", "42")
    shop:failures(1, "success")
    assert.same({ 0, 1 }, { shop:status().failed.resent, shop:status().consumers[1].resent })
    shop:finish(worker)
  end)

  -- LARGE_FAILURES=200 runs it with the default limits, bodies of 8 MiB and 1 GiB of address space.
  it("stores, tells and replays more large failures than its memory holds", function()
    local full = tonumber(os.getenv "LARGE_FAILURES")
    local count, body = full or 100, ("x"):rep(full and 8 << 20 or 1 << 20)
    local shop = Shop.new {
      app = (full and "" or 'limits = { held = "8MiB", body = "1MiB", unconfirmed = "2MiB" },')
        .. 'on_failed = function(failure) redis("INCRBY", "$APP:told", #failure.body) end',
    }
    -- The sanitizers reserve terabytes of addresses.
    local cap = support.asan and "true" or full and "ulimit -v 1048576" or "ulimit -d 131072"
    local function capped(...)
      local argv, options = shop:command(...)
      return support.start({ "sh", "-c", cap .. ' && exec "$@"', "sh", table.unpack(argv) }, options)
    end
    shop:ok "declare"
    for id = 1, count do
      local notice = { stage = "consume", consumer = "work", routing_key = "job", error = "no", body = body }
      notice.id, notice.digest = tostring(id), identity.of("job", tostring(id))
      notice.properties = native.amqp.encode_properties { message_id = notice.id }
      shop.broker:publish("", shop.name .. ".failed", Notice.write(notice))
    end
    local worker, seconds = capped("run", "--roles", "failed,scanner"), full and 300 or 60
    support.eventually(function()
      assert.equal(count * #body, tonumber(shop.redis("GET", shop.name .. ":told")))
    end, "every call of `on_failed`", seconds)
    assert.equal(0, capped("failed", "list", "--json"):wait(seconds))
    assert.equal(0, capped("failed", "replay", "--all"):wait(seconds))
    support.eventually(function()
      assert.is_true(shop.broker:depth(shop.name .. ".work") >= count)
    end, "the replays", seconds)
    assert.equal(0, worker:stop())
    shop.broker:call("queue.purge", { queue = shop.name .. ".work" })
    for _, key in ipairs(shop.redis("KEYS", ("{%s:0}:failure:*"):format(shop.name))) do
      shop.redis("UNLINK", key)
    end
  end)
end)
