local client = require "moonpost.clients.sql"
local target = require "moonpost.clients.sql.target"

local function refusal(url)
  local ok, err = pcall(target.parse, url)
  assert.is_false(ok)
  return err.message
end

describe("MOONPOST_SQL_URL", function()
  it("gives the driver's settings and our limits", function()
    local found = target.parse "postgresql://me:p%40ss@[::1]/my%20db?pool=3&timeout=2s&max_result=1MiB&sslmode=require"
    local settings = { host = "::1", port = "5432", user = "me", password = "p@ss", dbname = "my db" }
    settings.sslmode = "require"
    assert.same(settings, found.settings)
    assert.same({ "postgres", 3, 2, 1 << 20 }, { found.dialect, found.pool, found.timeout, found.max_result })
  end)

  it("may name a socket in place of a host", function()
    assert.equal("PostgreSQL at /run/pg", target.parse("postgres:///shop?host=/run/pg").label)
    assert.equal("MySQL at /run/my.sock", target.parse("mariadb://me@/shop?host=/run/my.sock").label)
  end)

  it("is refused with the cause", function()
    assert.matches("is not set", refusal(nil))
    assert.matches("postgres:// or mysql://", refusal "sqlite://host/db")
    assert.matches("pool: must be", refusal "mysql://host/db?pool=0")
    assert.matches('timeout: .*try "30s"', refusal "mysql://host/db?timeout=30")
    assert.matches('did you mean "sslmode"', refusal "mysql://host/db?ssl-mode=require")
    assert.matches('did you mean "verify%-full"', refusal "mysql://host/db?sslmode=verify_full")
  end)

  it("never shows a password that was not encoded", function()
    for _, password in ipairs { "se/cret", "12/cret", "12?cret", "12#cret", "se@cret", "se@cret/x" } do
      local message = refusal(("mysql://me:%s@host/db"):format(password))
      assert.matches("percent%-encode", message)
      assert.not_matches("cret", message)
    end
  end)

  it("says so when its driver was not built", function()
    local _, err = pcall(client.target, { sql = { postgres = {} } }, "mysql://host/db")
    assert.matches("names MySQL, but this program was built without that driver.*libmariadb%-dev", err.message)
  end)
end)
