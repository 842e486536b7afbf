local search = require "moonpost.message.search"

describe("a search", function()
  it("ignores case in any script, and leaves other bytes alone", function()
    assert.is_true(search.holds("Die ÜBERWEISUNG", search.fold "überweisung"))
    assert.is_true(search.holds("ошибка Сервера", search.fold "СЕРВЕРА"))
    assert.is_true(search.holds("οδός", search.fold "ΟΔΌΣ"))
    assert.is_false(search.holds("Uberweisung", search.fold "überweisung"))
    assert.equal("a\xC3\xFF\xED\xA0\x80订单", search.fold "A\xC3\xFF\xED\xA0\x80订单")
  end)

  it("tells Redis each letter's other case once", function()
    assert.same({ "Ü", "ü", "Я", "я" }, search.letters "üaüя订")
  end)
end)
