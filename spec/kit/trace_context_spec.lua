local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

describe("a message's trace context, while no spans are exported", function()
  local TRACE = "0af7651916cd43dd8448eb211c80319c"
  local PARENT = "00-" .. TRACE .. "-b7ad6b7169203331-01"

  local function three(headers)
    return { traceparent = headers.traceparent, tracestate = headers.tracestate, baggage = headers.baggage }
  end

  -- What a handler's second attempt passes on, for a message with these headers.
  local function passed_on(headers, own)
    local t = shop.start(function(msg)
      assert(msg.attempt == 2, "not yet")
      moonpost.log.info "handling"
      moonpost.http.get("https://api.test/", { headers = own })
      msg:send("done", {}, { headers = own })
    end)
    t.http:stub("GET", "https://api.test/")
    t:send("order", {}, { headers = headers })
    t:advance "10s"
    assert.same(three(t.http.requests[1].headers), three(t:sent("done")[1].headers))
    return three(t.http.requests[1].headers), t
  end

  it("goes on to sends and HTTP calls, and into the log", function()
    local headers = { traceparent = PARENT, tracestate = "vendor=1", baggage = "tenant=7,user=a%20b" }
    local seen, t = passed_on(headers)
    assert.same(headers, seen)
    local lines = {}
    for _, entry in ipairs(t.logs) do
      lines[#lines + 1] = entry.consumer == "work" and entry.trace_id or nil
    end
    assert.same({ TRACE, TRACE }, lines)
    assert.same({ traceparent = PARENT }, (passed_on { traceparent = PARENT }))
  end)

  it("reads a later version as the first", function()
    assert.same({ traceparent = PARENT }, (passed_on { traceparent = "cc" .. PARENT:sub(3) .. "-more" }))
  end)

  it("keeps only the baggage if the traceparent is not valid", function()
    for _, bad in ipairs {
      PARENT:upper(),
      PARENT .. "-more",
      "ff" .. PARENT:sub(3),
      (PARENT:gsub(TRACE, ("0"):rep(32))),
      (PARENT:gsub("b7ad6b7169203331", ("0"):rep(16))),
      7,
    } do
      assert.same({ baggage = "a=1" }, (passed_on { traceparent = bad, tracestate = "vendor=1", baggage = "a=1" }))
    end
  end)

  it("drops entries past the limits, and lists that no HTTP header can hold", function()
    local long = { traceparent = PARENT, tracestate = "a=1,b=" .. ("x"):rep(512), baggage = "a=1\r\nHost: b" }
    assert.same({ traceparent = PARENT, tracestate = "a=1" }, (passed_on(long)))
  end)

  it("gives way to a traceparent that the handler sets", function()
    local own = { traceparent = "00-1" .. PARENT:sub(5) }
    local seen = passed_on({ traceparent = PARENT, tracestate = "vendor=1", baggage = "a=1" }, own)
    assert.same({ traceparent = own.traceparent, baggage = "a=1" }, seen)
  end)
end)
