-- Debian 12's Lua goes on with a freed stack if a `__concat` has made the stack grow. At one of these depths it does.

local dialect = require "moonpost.testing.redis.dialect"
local errors = require "moonpost.errors"

local function at_depth(depth, fn)
  if depth == 0 then
    return (fn())
  end
  return (at_depth(depth - 1, fn))
end

local function assert_at_every_depth(expected, fn)
  for depth = 0, 2000 do
    assert.equal(expected, coroutine.wrap(at_depth)(depth % 200, fn), "depth " .. depth % 200)
  end
end

describe("`..` at the end of the stack", function()
  it("joins an error with text", function()
    local err = errors.new("invalid", "wrong")
    assert_at_every_depth("1: wrong, wrong!", function()
      return 1 .. ": " .. err .. ", " .. err .. "!"
    end)
  end)

  it("joins text and numbers in a script of the in-memory Redis, also where Lua cannot pause", function()
    local source = "local function b() return 'b' .. 1 + 1 end return 'a' .. b() .. 6 / 2 .. 'd'"
    local script = assert(dialect.compile(source, dialect.library()))
    assert_at_every_depth("ab23d", function()
      return (("x"):gsub("x", script))
    end)
  end)
end)
