local shop = require "spec.kit.shop"
local support = require "spec.support"

local function compress(module, bytes)
  local code = ("import sys, %s; sys.stdout.buffer.write(%s.compress(sys.stdin.buffer.read()))"):format(module, module)
  return support.run({ "python3", "-S", "-c", code }, { input = bytes }).stdout
end

local function batch(...)
  return string.pack((">s4"):rep(select("#", ...)), ...)
end

-- The handler's data, or nil and the reason for the rejection.
local function read(body, properties, more)
  local data
  local t = shop.start(function(msg)
    assert.equal(body, msg.body)
    data = msg.data
  end, nil, more)
  t:publish { exchange = "orders", routing_key = "order", id = "1", body = body, properties = properties }
  t:drain()
  local outcome = t:outcome("work", "1")
  assert.same({ data == nil and "failed" or "done", 1 }, { outcome.status, outcome.attempts })
  assert.equal(data == nil and body or nil, (t:failed()[1] or {}).body)
  t:stop()
  return data, outcome.error
end

local function reason(...)
  return select(2, read(...))
end

-- These bytes are also valid UTF-8, for two other letters.
local GBK, LATIN = '{"n":"\xC3\xA9\xCC\xA8"}', '{"n":"Zo\xEB"}'
local BATCH = { springBatchFormat = "lengthHeader4" }

describe("a body's charset", function()
  it("is converted, wherever the sender names it", function()
    assert.same({ n = "茅台" }, read(GBK, { content_encoding = "GBK" }))
    assert.same({ n = "茅台" }, read(GBK, { content_type = 'application/json; Charset="gbk"' }))
    assert.same({ n = "茅台" }, read(GBK, { headers = { ["rbs2-content-type"] = "application/json;charset=gbk" } }))
    assert.same({ n = "Zoë" }, read(LATIN, { content_encoding = "ISO-8859-1" }))
    assert.same({ n = "Zoë" }, read("\xFE\xFF" .. LATIN:gsub(".", "\0%0"), { content_encoding = "UTF-16" }))
    assert.same({ n = "Zoë" }, read('{"n":"Zoë"}', { content_encoding = "binary" }))
  end)

  it("is never guessed, and one that is unknown or does not fit is named", function()
    assert.matches("not UTF%-8", reason(LATIN, {}))
    assert.matches('"Klingon", but no such charset', reason(GBK, { content_encoding = "Klingon" }))
    assert.matches("no such charset", reason(LATIN, { content_encoding = "ASCII//IGNORE" }))
    assert.matches('"US%-ASCII", but byte 9 ', reason(LATIN, { content_encoding = "US-ASCII" }))
  end)

  it("does not matter to JSON that is all ASCII", function()
    assert.same({ n = 1 }, read('{"n":1}', { content_encoding = "application/json" }))
  end)

  it("cannot take the body past its limit", function()
    local body, small = '"' .. ("\xEB"):rep(60) .. '"', { limits = { body = 100 } }
    assert.matches("limit of 100 bytes", reason(body, { content_encoding = "latin1" }, small))
    local half = '"' .. ("\xEB"):rep(30) .. '"'
    local properties = { content_encoding = "latin1", headers = BATCH }
    assert.matches("limit of 100 bytes", reason(batch(half, half), properties, small))
  end)
end)

describe("a compressed body", function()
  it("is inflated by the label of Spring, Celery or Rebus", function()
    local zlib, gzip = compress("zlib", "[1]"), compress("gzip", "[1]")
    assert.same({ 1 }, read(zlib, { content_encoding = "deflate:UTF-8" }))
    assert.same({ 1 }, read(zlib, { content_encoding = "utf-8", headers = { compression = "application/x-gzip" } }))
    assert.same({ 1 }, read(gzip, { headers = { ["rbs2-content-encoding"] = "gzip" } }))
    assert.same({ n = "茅台" }, read(compress("gzip", GBK), { content_encoding = "gzip, GBK" }))
    assert.matches("not JSON", reason(gzip, {}))
  end)

  it("is rejected by name if it is damaged, too large, or of a kind that is not read", function()
    local zlib = compress("zlib", (" "):rep(1000))
    assert.matches("cut off", reason(zlib:sub(1, -5), { content_encoding = "deflate" }))
    assert.matches("limit of 100 bytes", reason(zlib, { content_encoding = "deflate" }, { limits = { body = 100 } }))
    assert.matches("x%-bz2.*only gzip and deflate", reason("BZh", { headers = { compression = "application/x-bz2" } }))
  end)
end)

describe("a batch of Spring's", function()
  it("is a list, also when it is compressed and in another charset", function()
    assert.same({ { a = 1 }, false, 2 }, read(batch('{"a":1}', "false", "2"), { headers = BATCH }))
    local properties = { content_encoding = "gzip:GBK", headers = BATCH }
    assert.same({ { n = "茅台" }, 1 }, read(compress("gzip", batch(GBK, "1")), properties))
  end)

  it("is rejected whole, with the place of the fault", function()
    assert.matches("message 2 of the batch: .*not JSON", reason(batch("1", "1,2"), { headers = BATCH }))
    assert.matches("cut off in message 2", reason(batch("1", "22"):sub(1, -2), { headers = BATCH }))
    assert.matches("more than 10000", reason(batch("1"):rep(10001), { headers = BATCH }))
    assert.matches('format "other"', reason(batch "1", { headers = { springBatchFormat = "other" } }))
  end)
end)

describe("a body that is not JSON", function()
  it("is rejected with its content type", function()
    for content_type, advice in pairs {
      ["application/x-java-serialized-object"] = "Jackson2JsonMessageConverter",
      ["application/x-python-serialize"] = "pickle",
      ["application/vnd.php.serialized"] = "PHP",
      ["application/x-protobuf"] = "`decode`",
    } do
      local words = reason("\x80\x04", { content_type = content_type, content_encoding = "binary" })
      assert.matches(content_type, words, 1, true)
      assert.matches(advice, words, 1, true)
    end
  end)

  it("is rejected with the value that JSON lacks", function()
    assert.matches("no NaN.* at byte 7", reason('{"n": NaN}', {}))
    assert.matches("no Infinity", reason("[-Infinity]", {}))
  end)
end)
