local host = require "moonpost.host"
local native = require "moonpost.native"
local support = require "spec.support"

describe("when each allocation fails in turn", function()
  for _, case in ipairs { "json", "properties", "bytes", "frames", "amqp", "redis", "resolver", "files", "process" } do
    it(case .. " neither crashes, nor leaks, nor gives a wrong result", function()
      local port = native.parse_url(support.servers.redis_url()).port
      local program = host.system.executable .. "-starved"
      local result = support.run { program, "spec/host/starved.lua", case, support.folder(), tostring(port) }
      assert.equal("", result.stderr)
      assert.equal(0, result.status)
      assert.is_true(tonumber(result.stdout:match "^(%d+) failures") > 0)
    end)
  end
end)
