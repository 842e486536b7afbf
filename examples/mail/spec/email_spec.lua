local testing = require "moonpost.testing"

describe("the notification service", function()
  local t
  local notice = { email = "ann@example.org", subject = "新的留言", content = "<b>Hello</b> & goodbye" }

  before_each(function()
    t = testing.start { app = "app.lua" }
    t.sql:stub("UPDATE failed_message", { count = 0 }, { count = 1 })
    t.sql:stub "INSERT INTO failed_message"
  end)

  after_each(function()
    t:stop()
  end)

  local function saved_status()
    return t.sql.queries[#t.sql.queries].values[1]
  end

  it("mails a notice as HTML, with the visitor's text escaped", function()
    t:send("leave", notice)
    t:drain()
    assert.equal(1, #t.mail.sent)
    assert.equal("新的留言", t.mail.sent[1].subject)
    assert.matches("&lt;b&gt;Hello&lt;/b&gt; &amp; goodbye", t.mail.sent[1].html, 1, true)
  end)

  it("retries three times, 30 s apart", function()
    t.mail:stub("*", { status = 451 }, { status = 451 }, { status = 451 }, { status = 250 })
    t:send("leave", notice)
    t:advance "89s"
    assert.equal(0, #t.mail.sent)
    t:advance "2s"
    assert.equal(1, #t.mail.sent)
    assert.same({}, t.sql.queries)
  end)

  it("follows a failure from failed to success in the table", function()
    t.mail:stub("*", { status = 451 })
    local id = t:send("leave", notice)
    t:advance "2m"
    assert.matches("^INSERT INTO failed_message", t.sql.queries[#t.sql.queries].text)
    assert.equal("failed", saved_status())

    t.mail:stub("*", { status = 250 })
    t:replay("email", id)
    t:advance "1m"
    assert.equal(1, #t.mail.sent)
    assert.equal("success", saved_status())
  end)

  it("rejects a notice without an address at once", function()
    t:send("leave", { subject = "Hello", content = "Hello" })
    t:advance "10s"
    assert.matches("has no email", t:failed()[1].error)
    assert.equal("failed", saved_status())
  end)
end)
