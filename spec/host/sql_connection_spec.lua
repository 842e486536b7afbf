local databases = require "spec.support.databases"
local host = require "moonpost.host"
local sql = require "moonpost.api.sql"
local sql_user = require "spec.support.sql_user"
local support = require "spec.support"

local function select_one()
  return sql.one("SELECT 1 AS n").n
end

for _, dialect in ipairs(databases.DIALECTS) do
  describe("a connection to " .. dialect, function()
    local server, db

    setup(function()
      server = databases.server(dialect)
    end)

    before_each(function()
      db = databases.new(dialect, server)
    end)

    it("names the server and the cause when it fails, but not the password", function()
      local err = sql_user(db.url:gsub(databases.PASSWORD, "wrong-secret")):fails(select_one)
      assert.equal("unavailable", err.code)
      assert.matches("cannot connect to %a+ at 127.0.0.1:" .. server.port, err.message)
      assert.matches(dialect == "postgres" and "password authentication failed" or "Access denied", err.message)
      assert.not_matches("secret", err.message)
      assert.is_nil(err.uncertain)
    end)

    it("tries each address of a name", function()
      local lookup = host.resolver.lookup
      support.cleanup(function()
        host.resolver.lookup = lookup
      end)
      function host.resolver.lookup(id)
        local real = lookup(id, "127.0.0.1")
        return {
          result = function()
            return { "127.0.0.2", "127.0.0.1" }
          end,
          close = function()
            real:close()
          end,
        }
      end
      assert.equal(1, sql_user(db.url:gsub("127.0.0.1", "localhost")):run(select_one))
    end)

    it("goes through a socket file", function()
      assert.equal(1, sql_user(db:with("host=" .. server.socket)):run(select_one))
    end)

    it("verifies the certificate and the name that it holds", function()
      local certificates = support.certificates()
      local function with(ca, name, database)
        local url = (database or db):with("sslmode=verify-full&sslrootcert=" .. ca)
        return sql_user(url:gsub("127.0.0.1", name))
      end
      assert.equal(1, with(certificates.ca, "localhost"):run(select_one))
      assert.matches("certificate", with(certificates.other_ca, "localhost"):fails(select_one).message)
      local misnamed = databases.new(dialect, databases.server(dialect, { certificate = certificates.misnamed }))
      assert.matches("certificate", with(certificates.ca, "localhost", misnamed):fails(select_one).message)
    end)

    it("is replaced after the server restarts, and the next statement does not notice", function()
      local user = sql_user(db.url)
      user:run(select_one)
      server:stop()
      assert.equal("unavailable", sql_user(db.url):fails(select_one).code)
      assert(server:start())
      assert.equal(1, user:run(select_one))
    end)

    it("is replaced when it has died without a word", function()
      local proxy = support.proxy(db.url)
      local user = sql_user(proxy.url)
      user:run(select_one)
      user.pool.idle[1].used_at = -math.huge
      proxy:silence()
      local wait = user:start(select_one)
      support.eventually(function()
        return proxy:held "up" > 0
      end)
      -- Only new connections lead to the server itself.
      user.pool.target.settings.port = tostring(server.port)
      proxy:cut()
      assert.equal(1, wait().value)
    end)

    it("gives up on a server that never answers the login", function()
      local proxy = support.proxy(db:with "connect_timeout=100ms")
      proxy:silence()
      assert.matches("no answer in time", sql_user(proxy.url):fails(select_one).message)
    end)

    it("marks a commit whose answer was lost as uncertain", function()
      db:query "CREATE TABLE t (n integer)"
      local proxy = support.proxy(db.url)
      local wait = sql_user(proxy.url):start(function()
        sql.transaction(function()
          sql.execute "INSERT INTO t VALUES (1)"
          proxy:silence "down"
        end)
      end)
      support.eventually(function()
        return db:value "SELECT n FROM t" == 1
      end)
      proxy:cut()
      local outcome = wait()
      assert.same({ "unavailable", true, true }, { outcome.err.code, outcome.err.uncertain, outcome.scope.uncertain })
    end)

    it("knows that a transaction was rolled back if it is lost before the commit", function()
      db:query "CREATE TABLE t (n integer)"
      local proxy = support.proxy(db.url)
      local outcome = sql_user(proxy.url):try(function()
        sql.transaction(function()
          sql.execute "INSERT INTO t VALUES (1)"
          proxy:cut()
          proxy:restore()
          pcall(sql.execute, "INSERT INTO t VALUES (2)")
        end)
      end)
      assert.same({ "unavailable" }, { outcome.err.code, outcome.err.uncertain, outcome.scope.uncertain })
      assert.same({}, db:query "SELECT n FROM t")
    end)
  end)
end
