local Sql = require "moonpost.testing.sql"
local World = require "moonpost.testing.world"
local client = require "moonpost.clients.sql"
local guard = require "moonpost.app.guard"
local sql = require "moonpost.api.sql"

describe("t.sql", function()
  local world, machine, stubs, worker

  before_each(function()
    world = World.new()
    machine, stubs = world:machine(), Sql.new(world)
    machine.host.sql = stubs:binding(machine)
    local pool = client.open { host = machine.host, loop = machine.loop, setting = function() end }
    worker = {
      service = function()
        return pool
      end,
    }
  end)

  local function run(fn, argument)
    local outcome
    machine.loop:spawn(function()
      local ok, result = guard.call({ worker = worker, generation = { app = {} } }, fn, argument)
      outcome = ok and { result } or { nil, result.value }
    end)
    assert.is_true(world:advance(3600, function()
      return outcome
    end))
    return outcome[1], outcome[2]
  end

  local function statuses()
    local found = {}
    for index, query in ipairs(stubs.queries) do
      found[index] = query.status
    end
    return found
  end

  it("answers in turn, whatever the case and spacing, and records the statement as written", function()
    stubs:stub("select * from t where n = ?", { { n = 1 } }, {}, function(query)
      return { rows = { { n = query.values[1] } } }
    end)
    local function find()
      return sql.one("SELECT n\n  FROM t WHERE n = ?", 7)
    end
    assert.same({ { n = 1 }, nil, { n = 7 }, { n = 7 } }, { run(find), run(find), run(find), (run(find)) })
    assert.same({ "SELECT n\n  FROM t WHERE n = ?", { 7 } }, { stubs.queries[1].text, stubs.queries[1].values })
    assert.same({}, stubs:unstubbed())
  end)

  it("lists a statement without a stub, even if the app swallows the error", function()
    run(function()
      pcall(sql.execute, "DELETE FROM t")
    end)
    assert.matches("^SQL DELETE FROM t %(try t.sql:stub", stubs:unstubbed()[1])
  end)

  it("refuses a reply that it does not understand", function()
    assert.is_false(pcall(stubs.stub, stubs, "x", { row = {} }))
  end)

  it("fails as a server does", function()
    stubs:stub("UPDATE", { error = "no", sqlstate = "23505" }, { fail = "reset" }, { fail = "stall" }, { count = 3 })
    local function failure()
      local _, err = run(sql.execute, "UPDATE t SET n = 1")
      return { err.code, err.sqlstate, err.uncertain }
    end
    assert.same({ "refused", "23505" }, failure())
    assert.same({ "unavailable", nil, true }, failure())
    assert.same({ "timeout", nil, true }, failure())
    stubs:down()
    world:drain()
    assert.same({ "unavailable" }, failure())
    stubs:up()
    assert.equal(3, run(sql.execute, "UPDATE t SET n = 1"))
  end)

  it("adds rows to a message table only with their transaction's commit", function()
    local function insert(id)
      sql.execute("INSERT INTO moonpost_messages (route, id, body) VALUES ('a, (b)', ?, '{}')", id)
    end
    run(function()
      sql.transaction(function()
        insert(1)
        pcall(sql.transaction, function()
          insert(2)
          error "undo"
        end)
        assert.same({}, stubs:rows())
      end)
      sql.transaction(function()
        insert(3)
        return false
      end)
    end)
    world:drain()
    assert.same({ "committed", "rolled back", "rolled back" }, statuses())
    local rows = stubs:rows()
    assert.same({ 1, "1", "a, (b)", "{}" }, { #rows, rows[1].id, rows[1].route, rows[1].body })
  end)
end)
