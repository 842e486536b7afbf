local html = require "moonpost.api.html"

describe("moonpost.html.escape", function()
  it("escapes markup and both quotes, and nothing else", function()
    assert.same({ "&lt;a b=&quot;&amp;amp;&#39;&quot;&gt;你好\n" }, { html.escape '<a b="&amp;\'">你好\n' })
    assert.equal("42", html.escape(42))
  end)

  it("refuses a missing value rather than print it", function()
    assert.equal("html.escape takes a string or a number, not nil", select(2, pcall(html.escape, nil)).message)
  end)
end)
