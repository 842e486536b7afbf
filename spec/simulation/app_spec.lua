-- Simulating one's own app.

local moonpost = require "moonpost"
local simulation = require "moonpost.simulation"

local function charge(msg, key)
  moonpost.http.post(
    "https://bank.test/charges",
    { json = { order = msg.id }, headers = { ["Idempotency-Key"] = key } }
  )
end

-- The bank charges once for each key, and each time without one.
local function shop(handler, options)
  options = options or {}
  options.app = {
    name = "shop",
    routes = { ["order.created"] = { exchange = "orders" }, ["order.paid"] = { exchange = "payments" } },
    consumers = { billing = { exchange = "orders", bind = "order.created", handler = handler } },
  }
  options.workload = options.workload
    or function(sim)
      sim.http:stub("POST", "https://bank.test/charges", { delay = "100ms" })
      for id = 1, 3 do
        sim:send("order.created", {}, { id = id })
      end
    end
  options.invariants = options.invariants
    or {
      ["no order is charged twice"] = function(sim)
        local keys = {}
        for index, request in ipairs(sim.http.requests) do
          local order, key = request.data.order, request.headers["idempotency-key"] or index
          assert((keys[order] or key) == key, "order " .. order)
          keys[order] = key
        end
      end,
    }
  return options
end

local function failure_of(options)
  local held, err = pcall(simulation.run, options)
  assert.is_false(held)
  return err
end

describe("a charge", function()
  it("outside a step is found, and its seed alone finds it again", function()
    local err = failure_of(shop(charge, { seeds = 200 }))
    assert.equal("no order is charged twice", err.promise)
    assert.matches("FAULT .*moonpost test %-%-replay " .. err.seed .. "$", err.message)
    assert.equal(err.message, failure_of(shop(charge, { seeds = { err.seed } })).message)
  end)

  it("in a step holds with the step's key, and only with it", function()
    local function stepped(keyed)
      return shop(function(msg)
        msg:step("charge", function(key)
          charge(msg, keyed and key or nil)
        end)
      end, { seeds = keyed and 50 or 1000, faults = { "crash", "pause" } })
    end
    assert.is_true(simulation.run(stepped(true)).commits > 50)
    assert.equal("no order is charged twice", failure_of(stepped(false)).promise)
  end)

  it("in a once step holds at a bank that has no keys", function()
    local uncertain = 0
    local options = shop(function(msg)
      msg:step("charge", function()
        charge(msg)
      end, { once = true })
    end, { seeds = 50, faults = { "crash", "pause" } })
    function options.uncertain()
      uncertain = uncertain + 1
    end
    assert.is_true(simulation.run(options).commits > 50)
    assert.is_true(uncertain > 0)
  end)
end)

describe("a simulation", function()
  local function pay(msg)
    msg:write("INCR", "paid")
    msg:send("order.paid", {})
  end

  it("shows invariants what is done, what has failed and what Redis holds", function()
    local seen
    local options = shop(function(msg)
      return msg.id == "2" and msg:reject "no card" or pay(msg)
    end, { seeds = 1, faults = {}, stand_in = "order.paid", invariants = {} })
    function options.invariants.look(sim)
      local failed = sim:failed()
      seen = { sim:done "billing", #failed, failed[1].id, sim.redis:call("GET", "paid") }
    end
    simulation.run(options)
    assert.same({ { "1", "3" }, 1, "2", "2" }, seen)
  end)

  it("fails for an invariant that returns false", function()
    local invariants = {
      never = function()
        return false
      end,
    }
    assert.matches(
      '^seed 1 breaks "never": it returned false',
      failure_of(shop(pay, { invariants = invariants })).message
    )
  end)

  it("fails for an app that never comes to rest", function()
    local err = failure_of(shop(function()
      moonpost.send("order.created", {}, { delay = "1h" })
    end, { within = "5h", faults = {} }))
    assert.matches('"all comes to rest": after 5h, a record is left in the outbox', err.message)
  end)

  it("says when a seed goes otherwise the second time", function()
    local calls = 0
    local invariants = {
      fickle = function()
        calls = calls + 1
        return calls > 1
      end,
    }
    assert.matches("It went otherwise", failure_of(shop(pay, { invariants = invariants })).message)
  end)

  it("names a mistake in the workload, the stubs or the options", function()
    local function typo(sim)
      sim:send("order.create", {})
    end
    local function stubless(sim)
      sim:send("order.created", {})
    end
    assert.matches('unknown route "order.create"', failure_of(shop(pay, { workload = typo })).message)
    assert.matches("no stub for HTTP POST", failure_of(shop(charge, { workload = stubless, faults = {} })).message)
    assert.matches('faults%[1%]: "crush" .*"crash"', failure_of(shop(pay, { faults = { "crush" } })).message)
  end)
end)

describe("a webhook", function()
  it("keeps the promises for what it accepts, and lets no forgery through", function()
    local handled = 0
    local options = shop(function(msg)
      handled = handled + 1
      assert(msg.id == "genuine")
    end, { seeds = 10, invariants = {} })
    local function verify(request)
      return request.headers.signature == "good" and request.body
    end
    options.app.webhooks = { bank = { route = "order.created", verify = verify } }
    function options.workload(sim)
      for _ = 1, 3 do
        sim:webhook("bank", { body = "genuine", headers = { signature = "good" } })
        sim:webhook("bank", function()
          return { body = "forged" }
        end)
      end
    end
    options.invariants["nothing has failed"] = function(sim)
      assert.same({}, sim:failed())
    end
    simulation.run(options)
    assert.is_true(handled > 0)
  end)
end)

describe("a booking in SQL", function()
  local function book(tx, msg)
    tx.execute("INSERT INTO booked VALUES (?)", msg.id)
    msg:write("INCR", "booked:" .. msg.id)
    msg:send("order.paid", {})
  end

  local function booking(transaction)
    return shop(function(msg)
      transaction(msg, function(tx)
        book(tx, msg)
      end)
      assert(msg.attempt > 1, "the first attempt fails after its commit")
    end, {
      seeds = 10,
      workload = function(sim)
        sim.sql:stub("INSERT INTO booked", { delay = "100ms" })
        for id = 1, 3 do
          sim:send("order.created", {}, { id = id })
        end
      end,
      invariants = {
        ["each order is booked once"] = function(sim)
          local booked = {}
          for _, query in ipairs(sim.sql.queries) do
            local id = query.values[1]
            assert(not (booked[id] and query.status == "committed"), "order " .. id)
            booked[id] = booked[id] or query.status == "committed"
          end
        end,
      },
    })
  end

  it("is found to repeat in a plain transaction", function()
    local err = failure_of(booking(function(_, fn)
      moonpost.sql.transaction(fn)
    end))
    assert.equal("each order is booked once", err.promise)
  end)

  it("commits once in msg:transaction, with all that it staged", function()
    local counts = simulation.run(booking(function(msg, fn)
      msg:transaction("book", fn)
    end))
    assert.is_true(counts.commits > 0)
  end)

  it("commits once for each message of a list", function()
    local options = booking()
    options.app.consumers.billing.batch = { size = 3, wait = "1s" }
    options.app.consumers.billing.handler = function(msgs)
      msgs:transaction("book", function(tx, fresh)
        for _, msg in ipairs(fresh) do
          book(tx, msg)
        end
      end)
      assert(msgs[1].attempt > 1, "the first attempt fails after its commit")
    end
    assert.is_true(simulation.run(options).commits > 0)
  end)
end)

it("takes a queue as being at rest whose consumer is full behind a failure", function()
  local function reject(msg)
    msg:reject()
  end
  local consumer =
    { exchange = "desk", bind = "ticket", ordered = true, max_parked = { count = 2 }, prefetch = 1, handler = reject }
  simulation.run {
    app = { name = "desk", routes = { ticket = { exchange = "desk" } }, consumers = { ticket = consumer } },
    seeds = 1,
    faults = {},
    within = "1m",
    workload = function(sim)
      for id = 1, 6 do
        sim:send("ticket", {}, { id = id, key = "a" })
      end
    end,
    invariants = {
      ["only the first has run"] = function(sim)
        return #sim:failed() == 1
      end,
    },
  }
end)
