local native = require "moonpost.native"
local support = require "spec.support"

describe("digests and encodings", function()
  it("match the standards", function()
    assert.equal("ba7816bf8f01cfea414140de5dae", native.hex(native.digest "abc"))
    assert.equal(native.digest "abc", native.digest("a", "", "bc"))
    assert.equal(native.digest "\2abc", native.identity("ab", "c"))
    assert.has_error(function()
      native.identity(("a"):rep(256), "")
    end)
    assert.equal("a9993e364706816aba3e25717850c26c9cd0d89d", native.sha1 "abc")
    assert.same({ "", "AA==", "//8=" }, { native.base64 "", native.base64 "\0", native.base64 "\255\255" })
    assert.equal("a%20%2F%00%C3%A9-._~", native.url_encode "a /\0é-._~")
    assert.equal("a /\0é+%zz", native.url_decode "a%20%2f%00%C3%A9+%zz")
  end)
end)

describe("inflate", function()
  local plain, zipped = ("order "):rep(100000), nil

  setup(function()
    zipped = support.run({ "gzip" }, { input = plain }).stdout
  end)

  it("inflates every member, up to the limit and no further", function()
    assert.equal(plain, native.inflate(zipped, #plain))
    assert.equal(plain .. plain, native.inflate(zipped .. zipped, 2 * #plain))
    assert.matches("limit of 599999 bytes", select(2, native.inflate(zipped, #plain - 1)))
    assert.matches("limit of 1000 bytes", select(2, native.inflate(zipped:rep(10000), 1000)))
  end)

  it("refuses damaged data", function()
    for _, bytes in ipairs { "", "plain", zipped:sub(1, -2), zipped .. "more", zipped:sub(1, -9) .. "checksum" } do
      assert.matches("damaged", select(2, native.inflate(bytes, 1e7)))
    end
  end)
end)

describe("parse_url", function()
  it("decodes the login and leaves the rest as written", function()
    local url = native.parse_url "amqps://us%3Aer:%2F%23%3F%40%C3%A9@[::1]:5671/%2F/../a?x=%20#top"
    assert.same({ "amqps", "us:er", "/#?@é", "::1", 5671 }, { url.scheme, url.user, url.password, url.host, url.port })
    assert.same({ "/%2F/../a", "x=%20", "top" }, { url.path, url.query, url.fragment })
    assert.same({ scheme = "redis", host = "cache", path = "/" }, native.parse_url "redis://cache")
    assert.equal("//", native.parse_url("amqp://broker//").path)
  end)

  it("hints at encoding a raw password, and never quotes it", function()
    for _, character in ipairs { "/", "#", "?", "@", " " } do
      local url, reason = native.parse_url("amqp://user:se" .. character .. "cret@broker")
      assert.is_nil(url)
      assert.matches("%2F %23", reason, 1, true)
      assert.not_matches("cret", reason)
    end
  end)

  it("refuses what is not a URL", function()
    for _, text in ipairs { "", "localhost:6379", "amqp://", "amqp://broker:99999", "amqp://broker\0.example.org" } do
      assert.matches("^not a URL", select(2, native.parse_url(text)))
    end
  end)
end)
