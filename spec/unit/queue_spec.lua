local Queue = require "moonpost.async.queue"
local Random = require "moonpost.testing.random"

it("the queue behaves as a list does, at both of its ends", function()
  local random, queue, model = Random.new(7), Queue.new(), {}
  for item = 1, 5000 do
    local choice = random:bytes(1):byte() % 4
    if choice == 0 then
      queue:push(item)
      table.insert(model, item)
    elseif choice == 1 then
      queue:push_front(item)
      table.insert(model, 1, item)
    elseif choice == 2 then
      assert.equal(model[1] and table.remove(model, 1), queue:pop())
    else
      assert.equal(table.remove(model), queue:pop_back())
    end
    assert.same({ #model, model[1], model[2] }, { queue.size, queue:peek(), queue:peek(2) })
  end
end)
