local Child = require "moonpost.async.child"
local host = require "moonpost.host"
local support = require "spec.support"
local loop = require("moonpost.async.task").current().loop

describe("a child process", function()
  it("gets its input, environment and folder, and gives its status and output", function()
    local result = Child.run(loop, {
      argv = { "sh", "-c", 'cat; cat here; echo "$WORD" >&2; exit 3' },
      input = "a\0b",
      env = { WORD = "two words" },
      cwd = support.folder { here = "!" },
    })
    assert.same({ status = 3, stdout = "a\0b!", stderr = "two words\n" }, result)
  end)

  it("names a program that cannot be started", function()
    local result, err = Child.run(loop, { argv = { "no-such-program" } })
    assert.is_nil(result)
    assert.matches('cannot start "no-such-program"', err.message, 1, true)
  end)

  it("is killed at its deadline", function()
    local result, err = Child.run(loop, { argv = { "sleep", "60" }, timeout = 0.05 })
    assert.is_nil(result)
    assert.same({ "timeout", 128 + 9 }, { err.code, err.status })
  end)

  it("is stopped by TERM, even when frozen", function()
    local child = Child.start(loop, { argv = { "sleep", "60" } })
    assert.is_nil(child:wait(0.01))
    child:signal "STOP"
    assert.equal(128 + 15, child:stop(30))
    assert.is_false(host.process.alive(child.pid))
  end)

  it("is killed when it ignores TERM", function()
    local stubborn = support.start { "sh", "-c", "trap '' TERM; echo $((1 + 1)) deaf; exec sleep 60" }
    stubborn:await "2 deaf"
    assert.equal(128 + 9, stubborn.child:stop(0.05))
  end)
end)
