local databases = require "spec.support.databases"
local example = require "spec.support.example"
local outside = require "spec.support.outside"
local support = require "spec.support"

describe("on real servers, the example", function()
  local function place_orders(app)
    app:start()
    app:ok("exec", "place.lua", "1", "1999")
    assert.matches("duplicate key", app:run("exec", "place.lua", "1", "1999").stderr)
    app:ok("exec", "place.lua", "2", "1")
  end

  it("orders-check counts an order once, as its README says", function()
    local app = example("orders-check", { "checkshop" }, { MOONPOST_SQL_URL = databases.new("postgres").url })
    place_orders(app)
    local redis = support.redis()
    support.eventually(function()
      assert.equal("2000", redis("GET", app.name .. "checkshop:revenue"))
    end)
  end)

  it("orders-table takes an order from PostgreSQL to MySQL, once it has the inbox that it asks for", function()
    local books = databases.new "mysql"
    local env = { MOONPOST_SQL_URL = databases.new("postgres").url, MOONPOST_SQL_BOOKS_URL = books.url }
    local app = example("orders-table", { "tableshop" }, env)
    app:ok("exec", "setup.lua")
    app:ok("schema", "--apply")
    local refused = app:run "run"
    assert.equal(1, refused.status)
    assert.matches("no table moonpost_inbox.*`moonpost schema %-%-inbox %-%-apply %-%-database books`", refused.stderr)
    app:ok("schema", "--inbox", "--apply", "--database", "books")
    place_orders(app)
    support.eventually(function()
      assert.same({ { n = 2, cents = "2000" } }, books:query "SELECT count(*) AS n, sum(cents) AS cents FROM revenue")
    end)
  end)

  it("orders-table gets both its databases from `moonpost dev`, which keeps their data", function()
    local app = example("orders-table", { "tableshop" }, { MOONPOST_ADMIN = "127.0.0.1:0" })
    local function booked()
      return app:exec('print(moonpost.sql.database("books").one("SELECT sum(cents) AS n FROM revenue").n)').stdout
    end
    local dev = app:spawn "dev"
    dev:await "%f[%w]ready%f[%W]"
    app:ok("exec", "setup.lua")
    app:ok("exec", "place.lua", "1", "1999")
    support.eventually(function()
      assert.equal("1999\n", booked())
    end)
    assert.equal(0, dev:stop())
    app:spawn("dev"):await "%f[%w]ready%f[%W]"
    assert.equal("1999\n", booked())
  end)

  it("mail sends what another client publishes, and follows a failure to success in its table", function()
    local db, smtp = databases.new "mysql", outside.smtp()
    local env = { MOONPOST_SQL_URL = db.url, MOONPOST_SMTP_URL = smtp.url }
    local app = example("mail", { "emailExchange", "emailQueue" }, env)
    app:write("app.lua", app:read("app.lua"):gsub('"mail"', '"$APP"'):gsub('"30s"', '"20ms"'))
    app:ok("exec", "setup.lua")

    local outage = support.proxy(smtp.url)
    outage:cut()
    app:start { env = { MOONPOST_SMTP_URL = outage.url } }
    local body = '{"email":"ann@example.org","subject":"新的留言","content":"<i>你好</i>"}'
    local properties = { content_type = "application/json", headers = { spring_returned_message_correlation = "m1" } }
    assert.is_true(support.amqp():publish(app.name .. "emailExchange", "email.topic.leave", body, properties))
    local function expect_row(status)
      support.eventually(function()
        local rows = db:query "SELECT message_id, body, status FROM failed_message"
        assert.same({ { message_id = "m1", body = body, status = status } }, rows)
      end)
    end
    expect_row "failed"

    outage:restore()
    app:ok("failed", "replay", "m1")
    expect_row "success"
    assert.equal(1, #smtp:received())
    assert.equal("新的留言", smtp:last().headers.subject)
    assert.matches("&lt;i&gt;你好&lt;/i&gt;", smtp:last().body.parts[2].text)
  end)
end)
