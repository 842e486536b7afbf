-- What the metrics do with names that would break Prometheus's text.

local metrics = require "moonpost.admin.metrics"
local shop = require "spec.kit.shop"

describe("the metrics", function()
  it("escape a label's quotes, backslashes, line ends and stray bytes", function()
    local worker = shop.start(print).fleet.members[1].worker
    local app = setmetatable({ name = 'a"b\\c\nd\xFF' }, { __index = worker.app })
    worker = setmetatable({ host = require "moonpost.host", app = app }, { __index = worker })
    local written = metrics.render(worker, { consumers = {} }, 0)
    assert.equal([[{app="a\"b\\c\nd\\xFF"} 1]], written:match "\nmoonpost_generation([^\n]*)")
  end)
end)
