local likeness = require "moonpost.ledger.likeness"

local function cause(reason)
  return likeness(reason, {})
end

-- Each list is one cause, and no two lists are the same one.
local CAUSES = {
  {
    "pay.lua:7: amount 25 EUR is over the limit",
    "pay.lua:7: amount 19.99 USD is over the limit",
    "pay.lua:31: amount $1,097.04 is over the limit",
    "pay.lua:7: amount 1.097,04 € is over the limit",
    "pay.lua:7: amount -£404 is over the limit",
    "pay.lua:7: amount CHF 503 is over the limit",
    "pay.lua:7: amount 500 is over the limit",
  },
  { "refund.lua:7: amount 25 EUR is over the limit" },
  {
    "token expired at 2030-01-31T08:00:00Z",
    "token expired at 2030-01-31 08:00:00.123+01:00",
    "token expired at Thu, 31 Jan 2030 08:00:00 GMT",
    "token expired at March 3rd, 2030 8:05 pm",
    "token expired at 1896076800",
  },
  {
    "GET https://shop.example/p/blue-shirt failed: no such product",
    "GET https://shop.example/p/hat?size=4&x=y failed: no such product",
  },
  { "GET https://shop.example/p/" .. ("long-"):rep(150) .. "slug failed: connection reset" },
  { "GET https://shop.example/p/" .. ("long-"):rep(150) .. "slug failed: bad certificate" },
  { "GET https://stock.example/p/hat failed: no such product" },
  { "coupon ANACRH is not valid", "coupon SUMMER30 is not valid", "coupon XY-ZZ is not valid" },
  { "upstream returned 404" },
  { "upstream returned 503" },
  { "upstream returned 477" },
  { "carrier: 502" },
  { "carrier: 504" },
  { "mail.test: 550 try no more" },
  { "mail.test: 554 try no more" },
  { "stock: 404 are missing", "stock: 7 are missing" },
  { "order 404 not found", "order 503 not found", "order #500 not found", "order ord_NffrFeUfNVbHib not found" },
  { "validation failed:\n  email is missing" },
  { "validation failed:\n  total is negative", "validation failed:\r\n\ttotal is negative\n" },
  { "a.lua:3: attempt to index a nil value (field 'customer')" },
  { "a.lua:3: attempt to index a nil value (field 'address')" },
  { "a.lua:3: assertion failed!" },
  { "a.lua:4: assertion failed!" },
  { "no account for 'Ada Lovelace'", "no account for 'O'Brien'", "no account for ''", "no account for 'zoë'" },
  { "customer Ada Lovelace is blocked", "customer Øystein is blocked", "customer ada@example.org is blocked" },
  { "connect ECONNREFUSED 10.0.0.1:5432", "connect ECONNREFUSED 10.0.3.17:6432" },
  { "connect ETIMEDOUT 10.0.0.1:5432" },
  {
    'status 402: {"error":{"code":"card_declined","charge":"ch_abc","amount":500}}',
    'status 402: {"error":{"code":"card_declined","charge":"x","amount":12}}',
  },
  { 'status 402: {"error":{"code":"expired_card","charge":"ch_abc","amount":500}}' },
  {
    'sql: duplicate key value violates unique constraint "users_name" (Key (name)=(ada) already exists.)',
    'sql: duplicate key value violates unique constraint "users_name" (Key (name)=(bo b) already exists.)',
  },
  { 'sql: duplicate key value violates unique constraint "users_mail" (Key (name)=(ada) already exists.)' },
  { "out of stock: A1", "out of stock: A1, B22, C3" },
  { 'unknown tags ["red"]', 'unknown tags ["red", "green", "blue"]' },
  { "1 item left after 950 ms", "503 items left after 2.5 seconds", "2 items left after 3s" },
}

describe("the cause of an error", function()
  it("is the same whatever its values, and differs where the trouble does", function()
    local seen = {}
    for _, reasons in ipairs(CAUSES) do
      local first = cause(reasons[1])
      assert.is_nil(seen[first], reasons[1])
      seen[first] = reasons[1]
      for _, reason in ipairs(reasons) do
        assert.equal(first, cause(reason), reason)
      end
    end
  end)

  it("reads like the error", function()
    assert.equal("pay.lua: amount # is over the limit", cause(CAUSES[1][1]))
    assert.equal("GET shop.example failed: no such product", cause(CAUSES[4][1]))
  end)

  it("is short and valid UTF-8 for any bytes", function()
    local pieces =
      { "'", '"', "\\", "\1", "\2", "\0", "\xFF", "€", "é", "a", "Z", "404", " ", "://", "=(", ")", ".", "-" }
    local state = 1
    for _ = 1, 200 do
      local parts = {}
      for index = 1, 1 + state % 600 do
        state = (state * 1103515245 + 12345) % (1 << 31)
        parts[index] = pieces[1 + (state >> 8) % #pieces]
      end
      local found = cause(table.concat(parts))
      assert.is_true(utf8.len(found) ~= nil and #found <= 1600, found)
    end
  end)
end)
