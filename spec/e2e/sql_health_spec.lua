local databases = require "spec.support.databases"
local json = require("moonpost.native").json
local outside = require "spec.support.outside"
local support = require "spec.support"

local APP = [[
return {
  name = "$APP",
  tables = { out = { poll = "100ms" } },
  inbox = {},
  routes = { job = { exchange = "$APP" } },
  consumers = {
    work = {
      exchange = "$APP", bind = "job",
      handler = function(msg)
        msg:transaction("note", function(tx) tx.execute("INSERT INTO seen VALUES (?)", msg.id) end)
      end,
    },
  },
}
]]

local function failures(app, env)
  local found = {}
  for _, finding in ipairs(json.decode(app:run("doctor", "--json", { env = env }).stdout).findings) do
    found[#found + 1] = finding.level == "fail" and finding.check or nil
  end
  return found
end

describe("an app's database", function()
  it("is looked at by the doctor, and its outage shows in status and in the metrics", function()
    local db = databases.new "postgres"
    local link = support.proxy(db.url)
    local app = support.app(APP, { MOONPOST_SQL_URL = link.url, MOONPOST_ADMIN = "127.0.0.1:0" })
    assert.same({ "tables", "inbox" }, failures(app))
    app:ok("schema", "--apply")
    app:ok("schema", "--apply", "--inbox")
    local worker = app:start()
    link:cut()
    assert.same({ "sql" }, failures(app))
    support.eventually(function()
      assert.matches("message table moonpost_messages: cannot connect to PostgreSQL", app:ok("status").stdout)
    end)
    local url = worker:await "dashboard is at (%S+)" .. "metrics"
    support.eventually(function()
      local metrics = support.run({ "curl", "-s", "--noproxy", "*", url }).stdout
      assert.matches('connection_up{[^}]*link="table moonpost_messages"} 0', metrics)
      assert.matches('trouble{[^}]*check="links"} 2', metrics) -- What the alert rules read.
    end)
  end)

  it("may be of encoding SQL_ASCII behind PgBouncer: a row that is not UTF-8 fails alone", function()
    local server, name = databases.shared "postgres", support.name "ascii"
    databases.connect(server.url):query(("CREATE DATABASE %s ENCODING 'SQL_ASCII' TEMPLATE template0"):format(name))
    local url = databases.pooler(server):gsub("postgres$", name)
    local app, db = support.app(APP, { MOONPOST_SQL_URL = url }), databases.connect(url)
    db:query "CREATE TABLE seen (id text)"
    app:ok("schema", "--apply")
    app:ok("schema", "--apply", "--inbox")
    app:start()
    local rows = [[('job', 'bad', E'caf\xE9'), ('job', 'good', 'café')]]
    db:query("INSERT INTO moonpost_messages (route, id, body) VALUES " .. rows)
    support.eventually(function()
      assert.same({ { id = "good" } }, db:query "SELECT id FROM seen")
      assert.same({ { status = 2 }, { status = 1 } }, db:query "SELECT status FROM moonpost_messages ORDER BY seq")
      assert.matches("its body is not UTF%-8", app:json("failed", "list", "--json")[1].error)
    end)
  end)
end)

describe("an app's mail server", function()
  it("is tried by the doctor, which sends nothing, and a refused login shows in status", function()
    local smtp = outside.smtp { password = "sesame" }
    local function url(password)
      return ("smtp://user:%s@%s?starttls=off"):format(password, smtp.address)
    end
    local app = support.app(
      [[return { name = "$APP", timers = { mail = { every = "200ms", handler = function()
        require("moonpost").mail.send { to = "ann@example.org", text = "hello" }
      end } } }]],
      { MOONPOST_SMTP_URL = url "wrong" }
    )
    assert.same({ "smtp" }, failures(app))
    assert.matches(
      "the SMTP server takes our",
      app:run("doctor", { env = { MOONPOST_SMTP_URL = url "sesame" } }).stdout
    )
    assert.same({}, smtp:received())
    app:start()
    support.eventually(function()
      assert.matches("refused the login", app:ok("status").stdout)
    end)
  end)
end)
