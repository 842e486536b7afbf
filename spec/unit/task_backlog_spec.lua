local task = require "moonpost.async.task"

describe("a loop with more ready tasks than a turn can run", function()
  local time, loop, finished

  -- Each of 100 tasks takes a millisecond.
  before_each(function()
    time, finished = 0, 0
    loop = task.loop {
      now = function()
        return time
      end,
      ready = function() end,
    }
  end)

  local function run_backlog()
    for _ = 1, 100 do
      loop:spawn(function()
        time, finished = time + 0.001, finished + 1
      end)
    end
    for _ = 1, 100 do
      loop:turn()
    end
    assert.equal(100, finished)
  end

  it("runs a task whose time has come before that backlog", function()
    local woke
    loop:spawn(function()
      task.sleep(0.005)
      woke = time
    end)
    run_backlog()
    assert.is_true(woke < 0.015)
  end)

  it("still gets through the backlog beside a timer that fills each turn", function()
    loop:spawn(function()
      while true do
        task.sleep(0)
        time = time + 0.02
      end
    end)
    run_backlog()
  end)
end)
