-- What `./dev demo` runs, under `moonpost exec`. It sends orders, and reads every total back from the servers.

local moonpost = require "moonpost"

local redis = moonpost.redis.call

local function say(format, ...)
  moonpost.sleep "20ms" -- Lets the worker's log lines come first.
  io.stdout:write(format:format(...), "\n"):flush()
end

---Runs the moonpost command, as an operator would in another terminal.
local function command(words)
  local pipe <close> = assert(io.popen('"${MOONPOST_PROGRAM:-moonpost}" ' .. words))
  return pipe:read "a"
end

local function show(words)
  say("\n$ moonpost %s\n%s", words, (command(words):gsub("\n$", "")))
end

local function status()
  return moonpost.json.decode(command "status --json")
end

local function await(what, condition)
  local deadline = moonpost.clock() + 60
  while not condition() do
    assert(moonpost.clock() < deadline, "gave up waiting until " .. what)
    moonpost.sleep "100ms"
  end
end

local function order(id, card)
  moonpost.send("order.created", { id = id, cents = 1000 * id, card = card }, { id = id })
end

local function await_shipped(count)
  await(count .. " orders are shipped", function()
    return redis("LLEN", "shop:shipped") >= count
  end)
end

say "\n1. Three orders are sent, charged and shipped."
for id = 1, 3 do
  order(id, "1111")
end
await_shipped(3)

say "\n2. Order 2 is sent again."
order(2, "1111")
await("the duplicate is dropped", function()
  return status().consumers[1].duplicate >= 1
end)
say "   It was dropped as a duplicate."

say "\n3. The bank declines order 4 once, and the retry succeeds."
redis("HSET", "bank:declines", "4444", 1)
order(4, "4444")
await_shipped(4)

say "\n4. The bank declines order 5 every time, so it uses up its retries."
redis("HSET", "bank:declines", "5555", 100)
order(5, "5555")
await("order 5 is in the failed store", function()
  return status().failed.failed == 1
end)
show "failed list"

say "\n5. The card is unblocked, and the operator replays order 5."
redis("HDEL", "bank:declines", "5555")
show "failed replay 5"
await_shipped(5)
show "failed list"

moonpost.sleep "200ms"
local seen, shipped = status(), redis("LRANGE", "shop:shipped", 0, -1)
local billing, shipping = seen.consumers[1], seen.consumers[2]
table.sort(shipped)

say "\nTotals, as RabbitMQ and Redis have them:"
local wrong = 0
for _, total in ipairs {
  { "messages accepted (6 orders, 5 payments)", seen.sent, 11 },
  { "orders charged", billing.done, 5 },
  { "duplicates dropped", billing.duplicate, 1 },
  { "attempts retried", billing.retried, 3 },
  { "revenue in cents", tonumber(redis("GET", "shop:revenue")), 15000 },
  { "orders shipped", table.concat(shipped, " "), "1 2 3 4 5" },
  { "failure records turned to success", seen.failed.success, 1 },
  { "failure records unresolved", seen.failed.failed + seen.failed.replaying, 0 },
  { "left in the outbox or a queue", seen.outbox.records + billing.ready + billing.retrying + shipping.ready, 0 },
} do
  local label, found, expected = table.unpack(total)
  wrong = wrong + (found == expected and 0 or 1)
  say("  %-42s %-10s %s", label, found, found == expected and "ok" or "WRONG: expected " .. expected)
end
assert(wrong == 0, "the totals do not add up")
say "\nNothing was lost, and nothing was committed twice."
