local databases = require "spec.support.databases"
local host = require "moonpost.host"
local native = require "moonpost.native"
local outside = require "spec.support.outside"
local support = require "spec.support"
local target = require "moonpost.clients.sql.target"

local function database(dialect)
  return function()
    return target.parse(databases.new(dialect):with "sslmode=disable").settings
  end
end

-- Each starts the server of a case, and gives what the case needs to reach it.
local SERVERS = {
  redis = function()
    return { port = native.parse_url(support.servers.redis_url()).port }
  end,
  tls = function()
    local files = support.certificates().server
    return { port = support.servers.redis({ tls = files }).tls_port, tls = { ca = files.ca } }
  end,
  http = function()
    return { url = outside.http().url }
  end,
  mail = function()
    return { url = outside.smtp().url }
  end,
  postgres = database "postgres",
  mysql = database "mysql",
}

local CASES = "json properties bytes frames amqp redis tls resolver files process zone http mail postgres mysql admin"

describe("when each allocation fails in turn", function()
  for case in CASES:gmatch "%a+" do
    it(case .. " neither crashes, nor leaks, nor gives a wrong result", function()
      local server = native.json.encode(SERVERS[case] and SERVERS[case]() or {})
      local program = host.system.executable .. "-starved"
      local result = support.run { program, "spec/host/starved.lua", case, support.folder(), server }
      assert.equal("", result.stderr)
      assert.equal(0, result.status)
      assert.is_true(tonumber(result.stdout:match "^(%d+) failures") > 0)
    end)
  end

  for case in ("spawn wake wait notify timers defer batch pool"):gmatch "%a+" do
    it(("the scheduler's %s fails only the caller"):format(case), function()
      local result = support.run { host.system.executable .. "-starved", "spec/host/starved_scheduler.lua", case }
      assert.equal("", result.stderr)
      assert.equal(0, result.status)
      assert.is_true(tonumber(result.stdout:match "^(%d+) failures") > 0)
    end)
  end
end)
