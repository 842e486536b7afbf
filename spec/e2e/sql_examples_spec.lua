local databases = require "spec.support.databases"
local example = require "spec.support.example"
local outside = require "spec.support.outside"
local support = require "spec.support"

describe("on real servers, the example", function()
  for name, shop in pairs { ["orders-table"] = "tableshop", ["orders-check"] = "checkshop" } do
    it(name .. " counts an order once, as its README says", function()
      local app = example(name, { shop }, { MOONPOST_SQL_URL = databases.new("postgres").url })
      if name == "orders-table" then
        app:ok("schema", "--apply")
      end
      app:start()
      app:ok("exec", "place.lua", "1", "1999")
      assert.matches("duplicate key", app:run("exec", "place.lua", "1", "1999").stderr)
      app:ok("exec", "place.lua", "2", "1")
      local redis = support.redis()
      support.eventually(function()
        assert.equal("2000", redis("GET", app.name .. shop .. ":revenue"))
      end)
    end)
  end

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
