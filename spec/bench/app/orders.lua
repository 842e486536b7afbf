-- Places COUNT orders from SENDERS tasks in one STYLE, and times each order and the whole run.

local moonpost = require "moonpost"

local style, count, senders = ...
local sql, PAD = moonpost.sql, ("x"):rep(236)
local ORDER = "INSERT INTO orders (id, pad) VALUES (?, ?)"
local placed, handled, latencies = 0, 0, {}
count = math.tointeger(tonumber(count))

function moonpost.state.handle()
  handled = handled + 1
end

-- Each style commits through a transaction, as an order of several rows would.
local place = ({
  alone = function(id)
    sql.transaction(function(tx)
      tx.execute(ORDER, id, PAD)
    end)
    handled = handled + 1
  end,
  table = function(id)
    sql.transaction(function(tx)
      tx.execute(ORDER, id, PAD)
      local body = moonpost.json.encode { n = id, pad = PAD }
      tx.execute("INSERT INTO moonpost_messages (route, body) VALUES ('job', ?)", body)
    end)
  end,
  check = function(id)
    moonpost.transaction("job", id, function()
      sql.transaction(function(tx)
        tx.execute(ORDER, id, PAD)
      end)
      return { n = id, pad = PAD }
    end)
  end,
})[style]

local function run(last)
  local tasks = {}
  for index = 1, tonumber(senders) do
    tasks[index] = moonpost.spawn(function()
      while placed < last do
        placed = placed + 1
        local started = moonpost.clock()
        place(placed)
        latencies[#latencies + 1] = moonpost.clock() - started
      end
    end)
  end
  for _, task in ipairs(tasks) do
    task:join()
  end
  local sent_at = moonpost.clock()
  while handled < last do
    moonpost.sleep "2ms"
  end
  return sent_at, moonpost.clock()
end

-- The first orders open the connections and declare the wait queue.
run(200)
latencies = {}
local start = moonpost.clock()
local sent_at, handled_at = run(200 + count)
print(moonpost.json.encode { sending = sent_at - start, handling = handled_at - start, latencies = latencies })
