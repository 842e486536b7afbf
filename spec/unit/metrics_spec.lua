-- What the metrics do with names that would break Prometheus's text.

local metrics = require "moonpost.admin.metrics"

describe("the metrics", function()
  it("escape a label's quotes, backslashes, line ends and stray bytes", function()
    local worker = {
      host = require "moonpost.host",
      app = { name = 'a"b\\c\nd\xFF' },
      roles = {},
      parts = {},
      generation = { number = 3 },
      publisher = { link = {} },
      tally = { sends = {} },
      ready = function()
        return true
      end,
      all_links = function()
        return {}
      end,
    }
    local written = metrics.render(worker, { consumers = {} }, 0)
    assert.equal([[{app="a\"b\\c\nd\\xFF"} 3]], written:match "\nmoonpost_generation([^\n]*)")
  end)
end)
