local support = require "spec.support"

describe("the specs' support", function()
  describe("report", function()
    local function busted(source)
      local file = support.folder { ["one_spec.lua"] = 'local support = require "spec.support"; ' .. source }
      return support.run { require("moonpost.host").system.executable, "test", file }
    end

    it("counts failures and errors, shows the logs of a failed spec, and ends with the total", function()
      local result = busted [[
        it("passes", function() support.run { "sh", "-c", "echo unseen >&2" } end)
        it("fails", function() support.run { "sh", "-c", "echo $((6 * 7))th clue >&2" }; assert.equal(1, 2) end)
        it("raises", function() error "boom" end)
        pending "is skipped"
      ]]
      assert.equal(1, result.status)
      assert.matches("42th clue", result.stdout)
      assert.not_matches("unseen", result.stdout)
      assert.matches("\n1 passed, 3 failed\n$", result.stdout)
    end)

    it("fails a spec whose process left a sanitizer's report", function()
      local result = busted [[
        it("leaks", function() support.run { "sh", "-c", "echo ==1==ERROR: LeakSanitizer: leaks >&2" } end)
      ]]
      assert.equal(1, result.status)
      assert.matches("\nfailed: leaks\n0 passed, 1 failed\n$", result.stdout)
    end)
  end)

  it("says what `eventually` last saw when it gives up", function()
    assert.error_matches(function()
      support.eventually(function()
        assert.equal("wanted", "seen")
      end, "the word", 0.01)
    end, "in vain for the word.*seen")
    assert.has_error(function()
      support.eventually(function()
        return nil
      end, "nothing", 0.01)
    end)
  end)

  it("silences, restores and cuts a link", function()
    local proxy, key = support.proxy(support.servers.redis_url()), support.name()
    local direct, through = support.redis(), support.redis(proxy.url)
    local reply
    proxy:silence "down"
    require("moonpost.async.task").current().loop:spawn(function()
      reply = through("INCR", key)
    end)
    support.eventually(function()
      return proxy:held() > 0
    end)
    assert.equal("1", direct("GET", key))
    assert.is_nil(reply)
    proxy:restore()
    assert.equal(
      1,
      support.eventually(function()
        return reply
      end)
    )
    proxy:cut()
    assert.error_matches(function()
      through "PING"
    end, "connection failed")
    proxy:restore()
    assert.equal(1, support.redis(proxy.url)("DEL", key))
  end)

  it("makes certificates that only its own authority vouches for", function()
    local made = support.certificates()
    local function verify(ca, cert)
      return support.run({ "openssl", "verify", "-x509_strict", "-CAfile", ca, cert }).status
    end
    assert.equal(0, verify(made.ca, made.server.cert))
    assert.equal(0, verify(made.ca, made.client.cert))
    assert.not_equal(0, verify(made.other_ca, made.server.cert))
  end)
end)
