local effect = require "spec.support.effect"
local errors = require "moonpost.errors"
local guard = require "moonpost.app.guard"
local host = require "moonpost.host"
local mail = require "moonpost.api.mail"
local native = require "moonpost.native"
local outside = require "spec.support.outside"
local support = require "spec.support"
local task = require "moonpost.async.task"

local function send(url, fields, scope)
  fields = fields or {}
  fields.to = fields.to or not fields.bcc and "ann@example.org" or nil
  fields.text = fields.text or not fields.html and "hello" or nil
  return effect(function()
    return mail.send(fields)
  end, scope, { SMTP_URL = url })
end

local function succeeds(...)
  local result, err = send(...)
  return result or error(tostring(err), 2)
end

local function fails(code, words, ...)
  local _, err, scope = send(...)
  assert.equal(code, err and err.code, tostring(err))
  assert.matches(words, err.message, 1, true)
  assert.equal(err.uncertain, scope.uncertain)
  return err
end

-- The types of a MIME tree, which must have no defects.
local function shape(part)
  assert.same({}, part.defects)
  local inner = {}
  for index, child in ipairs(part.parts or {}) do
    inner[index] = shape(child)
  end
  return part.type .. (inner[1] and "(" .. table.concat(inner, " ") .. ")" or "")
end

describe("moonpost.mail", function()
  local server
  setup(function()
    server = outside.smtp()
  end)

  local function arrives(fields)
    local result = succeeds(server.url, fields)
    local got = server:last()
    assert.equal(result.message_id, got.headers["message-id"])
    assert.is_true(got.ascii)
    return got, result
  end

  it("delivers to every recipient once, and names bcc in no header", function()
    local got, result = arrives {
      from = '"Shop, \\"Inc\\"" <shop@example.org>',
      to = { "ann@example.org", { name = "Bo <x@evil.test>", address = "bo@example.org" } },
      cc = "Cy <cy@example.org>",
      bcc = { "hidden@example.org", "ann@example.org" },
      reply_to = "help@example.org",
      headers = { ["List-Unsubscribe"] = "<https://example.org/u>" },
    }
    assert.same({ "ann@example.org", "bo@example.org", "cy@example.org", "hidden@example.org" }, got.recipients)
    assert.same({
      from = { { 'Shop, "Inc"', "shop@example.org" } },
      to = { { "", "ann@example.org" }, { "Bo <x@evil.test>", "bo@example.org" } },
      cc = { { "Cy", "cy@example.org" } },
      ["reply-to"] = { { "", "help@example.org" } },
    }, got.mailboxes)
    assert.not_matches("hidden", native.json.encode(got.headers))
    assert.equal("<https://example.org/u>", got.headers["list-unsubscribe"])
    assert.near(host.time(), got.date, 600)
    assert.same({ recipients = got.recipients, reply = "250 queued as 17", message_id = result.message_id }, result)
  end)

  it("keeps Chinese subjects, names, bodies and file names intact", function()
    local subject, filename, bytes =
      ("您的订单已发货 😀 "):rep(9) .. "!", ("发票 二〇三〇"):rep(5) .. ".pdf", host.random(5000)
    local got = arrives {
      from = "商店 <shop@example.org>",
      to = { name = "张三", address = "zhang@example.org" },
      subject = subject,
      text = "你好\n世界",
      html = '<p>你好<img src="cid:logo"></p>',
      attachments = {
        { filename = filename, content = bytes },
        { filename = 'a "b".png', content = "png", cid = "logo" },
        { filename = "empty", content = "", type = "text/csv" },
      },
    }
    assert.equal(subject, got.headers.subject)
    assert.same({ "商店", "张三" }, { got.mailboxes.from[1][1], got.mailboxes.to[1][1] })
    local body = "multipart/alternative(text/plain multipart/related(text/html image/png))"
    assert.equal("multipart/mixed(" .. body .. " application/pdf text/csv)", shape(got.body))
    local plain, related = table.unpack(got.body.parts[1].parts)
    assert.equal("你好\r\n世界", plain.text)
    assert.same({ 'a "b".png', "<logo>" }, { related.parts[2].filename, related.parts[2].cid })
    assert.same({ filename, native.hex(bytes) }, { got.body.parts[2].filename, got.body.parts[2].hex })
    assert.is_true(got.longest_line <= 100)
  end)

  it("keeps long lines, leading dots and text that looks encoded", function()
    local text = (".\r\n..a\r\n. \r\n"):rep(9000) .. ("x"):rep(5000) .. " \r\n=41\r\n."
    for _, subject in ipairs { ("word "):rep(300) .. "end", ("y"):rep(2000), "=?UTF-8?B?QQ==?=" } do
      local got = arrives { subject = subject, text = subject:find "^y" and text or nil }
      assert.equal(subject, got.headers.subject)
      assert.is_true(got.longest_line <= 100)
      assert.is_true(got.body.parts[1].text == (subject:find "^y" and text or "hello"))
    end
  end)

  it("never lets a line break become a header or a recipient", function()
    local evil = "a\r\nBcc: evil@example.org"
    local got = arrives {
      to = { name = evil, address = "ann@example.org" },
      subject = evil,
      headers = { ["X-Note"] = evil },
      attachments = { { filename = evil, content = "" } },
    }
    assert.same({ "ann@example.org" }, got.recipients)
    assert.is_nil(got.headers.bcc)
    local flat = "a Bcc: evil@example.org"
    assert.same({ flat, flat, flat }, { got.headers.subject, got.headers["x-note"], got.body.parts[2].filename })
    for _, to in ipairs { "ann@example.org\r\nRCPT TO:<evil@example.org>", "a@example.org, b@example.org", "ann", 5 } do
      assert.is_true(fails("invalid", "is not an address", server.url, { to = to }).permanent)
    end
    fails(
      "invalid",
      "media type",
      server.url,
      { attachments = { { filename = "a", content = "", type = "a/" .. evil } } }
    )
    fails("invalid", "plain name", server.url, { headers = { [evil] = "x" } })
    fails("invalid", "own fields", server.url, { headers = { BCC = "x" } })
  end)

  it("says what is wrong with a mail or the URL", function()
    fails("invalid", 'did you mean "subject"?', server.url, { subjet = "a" })
    fails("invalid", "no recipient", server.url, { to = {} })
    fails("invalid", "not UTF-8", server.url, { text = "\255" })
    fails("invalid", "must be a list", server.url, { attachments = { filename = "a", content = "b" } })
    assert.is_true(fails("limit", "send a link", server.url, { text = ("x"):rep(33 << 20) }).permanent)
    fails("invalid", "MOONPOST_SMTP_URL is not set", nil)
    fails("invalid", "unknown setting", server.url .. "?starttls=no")
    assert.not_matches(
      "secret",
      fails("invalid", "MOONPOST_SMTP_URL", "smtp://ann:secret/x@" .. server.address).message
    )
  end)

  it("derives the Message-ID from the step", function()
    local function ids(key)
      local scope = { step_key = key }
      return { succeeds(server.url, nil, scope).message_id, succeeds(server.url, nil, scope).message_id }
    end
    local first = ids "key"
    assert.same(first, ids "key")
    assert.not_equal(first[1], first[2])
    assert.not_equal(first[1], ids("other")[1])
    assert.not_equal(ids(nil)[1], ids(nil)[1])
  end)

  it("calls a refusal permanent only when it is about the mail", function()
    local before = #server:received()
    for name, permanent in pairs {
      ["550"] = true,
      ["550-5.1.1"] = true,
      ["552-5.2.2"] = true,
      ["501-5.1.3"] = true,
      ["550-5.4.1-Recipient-address-rejected"] = true,
      ["550-mailbox-is-over-quota"] = true,
      ["550-relay-not-permitted"] = false,
      ["550-5.4.5"] = false,
      ["550-daily-sending-quota-exceeded"] = false,
      ["550-5.1.0-Sender-address-rejected"] = false,
      ["554-your-host-is-blacklisted"] = false,
      ["550-5.3.5"] = false,
      ["450"] = false,
      ["530"] = false,
      ["552"] = false,
      ["554-5.7.1"] = false,
    } do
      local address = name .. "@example.org"
      local err =
        fails("refused", "not this one", server.url, { to = { "ann@example.org", address, "bo@example.org" } })
      assert.same({ permanent, address }, { err.permanent or false, err.recipient })
      assert.is_nil(err.uncertain)
    end
    local err = fails("refused", "the mail: 554 5.6.0 not this text", server.url, { to = "spam@example.org" })
    assert.same({ true, 554 }, { err.permanent, err.status, err.uncertain })
    assert.equal(before, #server:received())
  end)

  it("is uncertain only once the body has gone", function()
    assert.is_true(fails("unavailable", "may have taken", server.url, { to = "drop@example.org" }).uncertain)
    support.eventually(function()
      assert.is_true(fails("timeout", "200ms", server.url, { to = "stall@example.org", timeout = "200ms" }).uncertain)
    end)
    assert.is_nil(fails("timeout", "50ms", outside.smtp({ silent = true }).url, { timeout = "50ms" }).uncertain)
    assert.is_nil(fails("unavailable", "connect", "smtp://127.0.0.1:" .. host.system.free_port()).uncertain)
  end)

  it("does not wait for the answer to QUIT", function()
    local deaf = outside.smtp { deaf_to_quit = true }
    succeeds(deaf.url, { timeout = "1h" })
    fails("refused", "550", deaf.url, { to = "550@example.org", timeout = "1h" })
  end)

  it("queues mails past its threads, and frees a thread when the caller is stopped", function()
    local own, scopes = outside.smtp(), {}
    for index = 1, 20 do
      scopes[index] = {}
      task.current().loop:spawn(function()
        send(own.url, { to = "stall@example.org", timeout = "1h" }, scopes[index])
      end)
    end
    support.eventually(function()
      return #own:received() == 16
    end)
    fails("timeout", "50ms", own.url, { timeout = "50ms" })
    for index = 20, 1, -1 do
      guard.stop(scopes[index], errors.new("timeout", "stopped"))
    end
    task.sleep(0)
    succeeds(own.url)
    assert.equal(17, #own:received())
    assert.same({ true }, { scopes[16].uncertain, scopes[17].uncertain })
  end)

  for _, tls in ipairs { "starttls", "smtps" } do
    it("logs in over " .. tls .. ", and checks the certificate", function()
      local guarded, ca = outside.smtp { tls = tls, password = "p@ss/wörd" }, "?ca=" .. support.certificates().ca
      local url = guarded.url:gsub("//", "//ann:" .. native.url_encode("p@ss/wörd"):gsub("%%", "%%%%") .. "@")
      fails("tls", "?ca=FILE", url)
      assert.not_matches("login", guarded.process:log())
      succeeds(url .. ca)
      assert.same({ true, true }, { guarded:last().tls, guarded:last().login })
      local err = fails("refused", "the login: 535", guarded.url:gsub("//", "//ann:wrong@") .. ca)
      assert.not_matches("wrong", err.message)
      assert.is_nil(err.permanent)
      assert.is_nil(fails("refused", "530", guarded.url .. ca).permanent)
      assert.is_true(fails("unavailable", "may have taken", url .. ca, { to = "drop@example.org" }).uncertain)
    end)
  end

  it("logs in by password although the server offers GSSAPI and NTLM first", function()
    local exchange = outside.smtp { password = "secret", mechanisms = "GSSAPI NTLM LOGIN" }
    for _, user in ipairs { "ann%40example.org", "CORP%5Cann" } do
      succeeds(("smtp://%s:secret@%s?starttls=off"):format(user, exchange.address))
    end
    local url = ("smtp://ann:secret@%s?starttls=off&auth="):format(exchange.address)
    fails("refused", "the login: 504", url .. "ntlm")
    fails("refused", "auth=", url .. "plain")
    fails("invalid", "unknown setting", url .. "guess")
    local windows = outside.smtp { password = "secret", mechanisms = "NTLM" }
    fails("refused", "the login: 504", ("smtp://ann:secret@%s?starttls=off"):format(windows.address))
  end)

  it("writes a domain in punycode, and fails at once for a name that the server cannot take", function()
    local old = outside.smtp { ascii = true }
    succeeds(old.url, { to = "Mara <mara@Bücher.example>", from = "shop@例え.example" })
    local got = old:last()
    assert.same({ "mara@xn--bcher-kva.example" }, got.recipients)
    assert.same({ "shop@xn--r8jz45g.example", true }, { got.sender, got.ascii })
    local err = fails("refused", "SMTPUTF8", old.url, { to = { "ann@example.org", "zoë@example.org" } })
    assert.same({ true, "zoë@example.org" }, { err.permanent, err.recipient })
    assert.is_nil(fails("refused", "SMTPUTF8", old.url, { from = "zoë@example.org" }).permanent)
    assert.equal(1, #old:received())
    succeeds(server.url, { bcc = { "ann@example.org", "zoë@example.org" } })
    assert.equal("zoë@example.org", server:last().recipients[2])
  end)

  it("names an attachment in its type too, and labels it as MIME demands", function()
    local got = arrives {
      attachments = {
        { filename = "发票.PDF", content = "%PDF" },
        { filename = "a.txt", content = "Zoë" },
        { filename = "b.eml", content = "Subject: b\n\nb\n", type = "message/rfc822" },
        { filename = "c.eml", content = "\xFF", type = "message/rfc822" },
      },
    }
    local types = "application/pdf text/plain message/rfc822(text/plain) application/octet-stream"
    assert.equal("multipart/mixed(text/plain " .. types .. ")", shape(got.body))
    local _, pdf, note, forwarded = table.unpack(got.body.parts)
    assert.same({ "发票.PDF", "发票.PDF", "a.txt", "utf-8" }, { pdf.name, pdf.filename, note.name, note.charset })
    assert.equal("b\r\n", forwarded.parts[1].text)
  end)

  it("never encodes a URL or an id in a header, and keeps to the lengths of lines", function()
    for _, size in ipairs { 900, 3000 } do
      local url = "<https://example.org/u?a==?" .. ("x"):rep(size) .. ">"
      local raw = arrives({ headers = { ["List-Unsubscribe"] = url .. ", <https://example.org/é>" } }).raw
      assert.matches(url .. ",<https://example.org/%C3%A9>", raw:gsub("\r\n ", ""):gsub(" ", ""), 1, true)
      assert.equal(size == 900, raw:find(url, 1, true) ~= nil)
      assert.is_true(server:last().longest_line <= 998)
    end
    local note = ("é"):rep(60)
    local got = arrives { headers = { ["List-Id"] = "Bücher <books.example.org>", ["X-A-Rather-Long-Name"] = note } }
    assert.matches("List%-Id: =%?UTF%-8%?B%?%S+%s+<books.example.org>", got.raw)
    assert.equal(note, got.headers["x-a-rather-long-name"])
    assert.is_true(#got.raw:match "X%-A%-Rather[^\r]*" <= 76)
  end)

  it("sends no password in the clear unless the URL asks for it", function()
    local clear = outside.smtp { password = "secret" }
    local url = "smtp://ann:secret@" .. clear.address
    fails("tls", "starttls=off", url)
    assert.not_matches("login", clear.process:log())
    succeeds(url .. "?starttls=off")
    assert.same({ false, true }, { clear:last().tls, clear:last().login })
  end)
end)
