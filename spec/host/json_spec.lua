local json = require("moonpost.native").json
local same = require "spec.host.same"

local function refusal(result, reason)
  assert.is_nil(result)
  return reason
end

local function again(text)
  return json.encode((json.decode(text)))
end

describe("json", function()
  it("keeps values and shapes through decoding and encoding", function()
    for _, text in ipairs {
      '{"a":[],"b":{},"c":null,"d":199.99}',
      "[9007199254740992,9007199254740993,9223372036854775807,-9223372036854775808]",
      "[42,42.0,-0.0,0.1,0.0001,1e-05,0.30000000000000004,1e+300,5e-324,1.7976931348623157e+308]",
      '[null,[null],"a\\u0000b","a/b","é😀","\\"\\\\\\n"]',
      '{"":1}',
      "null",
      "false",
      "7",
    } do
      assert.equal(text, again(text))
    end
  end)

  it("reads a null field as nil, and writes it again unless it was set", function()
    local value = json.decode '{"a":null,"b":null,"c":[null]}'
    assert.same({ c = { json.null } }, value)
    value.b = false
    assert.equal('{"a":null,"b":false,"c":[null]}', json.encode(value))
  end)

  it("sorts keys, and tells an empty list from an empty table", function()
    assert.equal('{"B":[],"a":{},"b":[1]}', json.encode { b = json.array { 1 }, a = {}, B = json.array() })
  end)

  it("takes a BOM, CRLF and blank lines", function()
    assert.same({ a = 1 }, json.decode '\u{FEFF}\r\n{\r\n"a" : 1\r\n}\r\n\r\n')
  end)

  it("reads every escaped pair of surrogates", function()
    for code = 0x10000, 0x10FFFF, 0x1FF do
      local pair = ("\\u%04x\\u%04X"):format(0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF))
      assert.equal(utf8.char(code, 92, code), json.decode('"' .. pair .. "\\\\" .. pair .. '"'))
    end
    assert.equal("\\ud836\\udc00", json.decode [["\\ud836\\udc00"]])
  end)

  it("reads half of a pair of surrogates as the replacement character", function()
    assert.equal("a\u{FFFD}", json.decode [["a\ud83d"]])
    assert.equal("\u{FFFD}\u{FFFD}😀\u{FFFD}\n", json.decode [["\uDE00\ud83d\ud83d\ude00\ud83d\n"]])
  end)

  it("takes the later of two fields with one key", function()
    assert.equal('{"a":2,"b":null,"c":3}', again '{"a":1,"b":1,"c":null,"a":2,"b":null,"c":3}')
  end)

  it("writes control characters with the shortest escapes, in lower case", function()
    assert.equal('"\\u0001\\b\\t\\n\\f\\r\\u001f\127"', json.encode "\1\b\t\n\f\r\31\127")
  end)

  it("refuses what is not JSON, and says where", function()
    local texts = [=[
      { [1 [1,] {"a":1,} {'a':1} {a:1} NaN -Infinity TRUE nul 01 -01 1. .5 1e - +1 1-2 "open "\x" "\u12" {}x [1]] 1,2
      /**/1 [,] {,} [1,,2] {"a":} {"a"} {1:2} [1:2] [1} 1] "a""b" truefalse "\
    ]=]
    for text in texts:gmatch "%S+" do
      assert.matches("at byte %d+$", refusal(json.decode(text)), nil, nil, text)
    end
    for _, text in ipairs { "", " ", "1 2", '"a\nb"', "{}\0", '"\255"', '"\192\128"', '"\237\160\128"', '"\226\130' } do
      assert.matches("at byte %d+$", refusal(json.decode(text)))
    end
    for text, reason in pairs {
      ['{"a": x}'] = "unexpected character at byte 7",
      ['\u{FEFF}{"a" 1}'] = "a colon is expected at byte 9",
      ['["\\n\255", x]'] = "the text is not UTF-8 at byte 5",
      ['["\\n", 1e999]'] = "a number is too large for a float (send it as a string) at byte 8",
      ["[1, 2"] = "unexpected end of data at byte 5",
      ["[] []"] = "more text follows the value at byte 4",
    } do
      assert.equal(reason, refusal(json.decode(text)))
    end
  end)

  it("looks at every place of a long string", function()
    for before = 0, 24 do
      local function around(text)
        return ("x"):rep(before) .. text .. ("y"):rep(24)
      end
      for _, odd in ipairs { '"', "\\", "\31", "é", "\127" } do
        assert.same({ around(odd), 1 }, json.decode(json.encode { around(odd), 1 }))
      end
      for _, bad in ipairs { "\31", "\128", "\255" } do
        assert.matches("at byte " .. before + 2 .. "$", refusal(json.decode('"' .. around(bad) .. '"')))
      end
      assert.matches("a key holds a NUL", refusal(json.decode('{"' .. around "\\u0000" .. '":1}')))
      assert.matches("not UTF%-8", refusal(json.encode(around "\128")))
    end
  end)

  it("refuses what it would have to change", function()
    assert.matches("64 bits", refusal(json.decode "[9223372036854775808]"))
    assert.matches("64 bits", refusal(json.decode "-9223372036854775809"))
    assert.matches("64 bits", refusal(json.decode "123456789012345678901234567890"))
    assert.matches("too large", refusal(json.decode "1e999"))
    assert.matches("a key holds a NUL", refusal(json.decode '{"a\\u0000b" :1}'))
  end)

  it("names the value that cannot be written", function()
    assert.equal("value.a[2]: JSON has no NaN or infinity", refusal(json.encode { a = { 1, 0 / 0 } }))
    assert.equal("value.a: JSON cannot hold a function", refusal(json.encode { a = print }))
    assert.matches("infinity", refusal(json.encode(math.huge)))
    assert.matches("^value.a: the string is not UTF%-8", refusal(json.encode { a = "\255" }))
    assert.matches("a key holds a NUL", refusal(json.encode { ["a\0b"] = 1 }))
    for _, mixed in ipairs { { 1, nil, 3 }, { 1, a = 2 }, { [0] = 1 }, { [1.5] = 1 }, json.array { a = 1 } } do
      assert.matches("keys 1 to n", refusal(json.encode(mixed)))
    end
  end)

  it("limits nesting, which also stops a cycle", function()
    local deepest = ("["):rep(64) .. "1" .. ("]"):rep(64)
    assert.equal(deepest, again(deepest))
    assert.matches("more than 64 deep", refusal(json.decode("[" .. deepest .. "]")))
    assert.matches("more than 64 deep", refusal(json.encode { (json.decode(deepest)) }))
    assert.matches("more than 1000 deep", refusal(json.decode(("["):rep(1e6), 1e6)))
    assert.truthy(json.encode(json.decode(("["):rep(1000) .. "1" .. ("]"):rep(1000), 1000), 1000))
    local cycle = {}
    cycle.left, cycle.right = cycle, cycle
    assert.matches("hold itself", refusal(json.encode(cycle)))
  end)

  it("refuses more objects than it can hold in bounded memory", function()
    assert.matches("more than 500,000 objects", refusal(json.decode("[" .. ("{},"):rep(500000) .. "{}]")))
  end)

  it("gives back any value that it has written", function()
    math.randomseed(20240607)
    local function text()
      local codes = {}
      for index = 1, math.random(0, 8) do
        codes[index] = ({ math.random(127), math.random(0xD7FF), math.random(0xE000, 0x10FFFF) })[math.random(3)]
      end
      return utf8.char(table.unpack(codes))
    end
    local function value(depth)
      local float = string.unpack("d", string.pack("j", math.random(0)))
      local amount = math.random(-1e9, 1e9) / 10 ^ math.random(0, 12)
      local leaves = { text() .. "\0", math.random(0), float - float == 0 and float or 0.5, amount, true, false }
      local choice = math.random(#leaves + (depth < 4 and 4 or 0))
      local made = choice % 2 == 0 and json.array() or {}
      for index = 1, choice > #leaves and math.random(0, 5) or 0 do
        made[choice % 2 == 0 and index or text()] = value(depth + 1)
      end
      return choice > #leaves and made or leaves[choice]
    end
    for _ = 1, 2000 do
      local original = value(0)
      local encoded = assert(json.encode(original))
      assert(same(original, json.decode(encoded)), encoded)
    end
  end)
end)
