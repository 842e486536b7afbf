local statement = require "moonpost.clients.sql.statement"

local function prepare(dialect, written, ...)
  return statement.new(dialect, written, table.pack(...))
end

local function refusal(...)
  local ok, err = pcall(prepare, ...)
  assert.is_false(ok)
  return err.message
end

describe("a statement for PostgreSQL", function()
  -- Each takes one value, at the `@`.
  for _, shape in ipairs {
    "SELECT '?', 'it''s ?', @",
    [[SELECT '\', @]],
    [[SELECT E'\'?', @]],
    [[SELECT date'\', @]],
    'SELECT "a?""?", @',
    "SELECT $$?'$$, $tag$ $$ ? $1 $tag$, @",
    "SELECT a$1, a$b$, @",
    "SELECT /* ? /* ? */ ' */ @ -- ?",
    "SELECT -- '?\r\n@",
    "SELECT data ? 'key', data ?| array['a'], data ?& keys, @",
    "SELECT @||'x'",
    "SELECT @::int",
  } do
    it("finds the placeholder in " .. shape:gsub("%c", " "), function()
      assert.equal(shape:gsub("@", "$1"), prepare("postgres", shape:gsub("@", "?"), 1).text)
      assert.equal(shape:gsub("@", "$1"), prepare("postgres", shape:gsub("@", "$1"), 1).text)
    end)
  end

  it("reads ?? as the operator ?, and leaves @? alone", function()
    assert.equal("SELECT a ? $1, a @? $2", prepare("postgres", "SELECT a ?? ?, a @? ?", "k", "$.k").text)
  end)

  it("leaves every ? alone beside $1", function()
    assert.equal("SELECT a ? $1, a ? b", prepare("postgres", "SELECT a ? $1, a ? b", "k").text)
  end)

  it("keeps a placeholder apart from the word before it", function()
    assert.equal("SELECT 1 LIMIT $1", prepare("postgres", "SELECT 1 LIMIT?", 1).text)
  end)
end)

describe("a statement for MySQL", function()
  for _, shape in ipairs {
    [[SELECT '\'?', "\"?", 'it''s ?', @]],
    [[SELECT `a?\`, @]],
    "SELECT # ?\n-- ?\n/* /* ? */ @",
    "SELECT 1--@",
    "SELECT a$1, @|1",
  } do
    it("finds the placeholder in " .. shape:gsub("%c", " "), function()
      assert.equal(shape:gsub("@", "?"), prepare("mysql", shape:gsub("@", "?"), 1).text)
      assert.equal(shape:gsub("@", "?"), prepare("mysql", shape:gsub("@", "$1"), 1).text)
    end)
  end

  it("puts the values of $n in the order of the text", function()
    local prepared = prepare("mysql", "SELECT $2, $1, $2", nil, "b")
    assert.same({ "SELECT ?, ?, ?", { "b", nil, "b", n = 3 } }, { prepared.text, prepared.values })
  end)

  it("refuses both kinds at once, and numbers that it cannot hold", function()
    assert.matches("mixes", refusal("mysql", "SELECT $1, ?", 1, 2))
    assert.matches("value 1 is not a finite number", refusal("mysql", "SELECT ?", 0 / 0))
  end)
end)

describe("a statement's values", function()
  it("must be as many as the placeholders, nil included", function()
    assert.matches("takes 2 value%(s%) but got 1", refusal("postgres", "SELECT ?, ?", 1))
    assert.matches("takes 0 value%(s%) but got 1", refusal("mysql", "SELECT 1", nil))
    assert.matches("at most 65535", refusal("postgres", "SELECT $99999999999999999999"))
  end)

  it("are refused with advice when SQL has no type for them", function()
    assert.matches("value 2 is a table.*json.encode", refusal("postgres", "SELECT ?, ?", 1, { bytes = "" }))
    assert.matches("is a function", refusal("mysql", "SELECT ?", print))
    assert.matches("sql.binary", refusal("postgres", "SELECT ?", "a\0b"))
    assert.matches("sql.binary", refusal("mysql", "SELECT ?", "\xff"))
    assert.matches("must be a statement", refusal("mysql", nil))
    assert.matches("NUL", refusal("postgres", "DELETE FROM t\0 WHERE false"))
  end)
end)
