-- Money moves between accounts in PostgreSQL, through two workers, while faults strike. The balances must come out as
-- they do in Lua, so the tally reads nothing of Moonpost's.

local Random = require "moonpost.testing.random"
local Server = require "moonpost.cli.servers.server"
local databases = require "spec.support.databases"
local json = require("moonpost.native").json
local support = require "spec.support"
local task = require "moonpost.async.task"

local ACCOUNTS, FOLLOWED, STILL_SECONDS = 500, 10, 120

-- Each of PostgreSQL's processes leads a group of its own, so each needs the signal.
local function signal_all(server, name)
  server:signal "STOP"
  local argv = { "sh", "-c", 'kill -s "$0" "$@"', name }
  for pid in support.read(("/proc/%d/task/%d/children"):format(server.pid, server.pid)):gmatch "%d+" do
    argv[#argv + 1] = pid
  end
  support.run(argv)
  server:signal(name)
end

local function kill_worker(bank)
  bank.workers[1]:kill()
  table.insert(bank.workers, bank.workers[1]) -- For its log.
  bank.workers[1] = bank.app:spawn "run"
end

local function flush(bank)
  support.redis(bank.redis.url) "FLUSHALL"
end

local FAULTS = {
  {
    name = "kill -9 PostgreSQL",
    strike = function(bank)
      signal_all(bank.server, "KILL")
      Server.kill(bank.server)
      support.eventually(function()
        return bank.server:start()
      end, "PostgreSQL to start again", 120)
    end,
  },
  {
    name = "SIGSTOP PostgreSQL",
    strike = function(bank)
      signal_all(bank.server, "STOP")
      task.sleep(8)
      signal_all(bank.server, "CONT")
    end,
  },
  {
    -- Each connection stops at its next statement, which the server still runs. For one in five that is a COMMIT.
    name = "cut PostgreSQL during commits",
    strike = function(bank)
      for _ = 1, 3 do
        bank.link:silence "down"
        task.sleep(0.3)
        bank.link:cut()
        bank.link:restore()
        task.sleep(0.7)
      end
    end,
  },
  { name = "flush Redis", strike = flush },
  { name = "kill -9 worker", strike = kill_worker },
  {
    name = "kill -9 worker, and flush Redis",
    strike = function(bank)
      kill_worker(bank)
      task.sleep(bank.random:fraction())
      flush(bank)
    end,
  },
  {
    name = "SIGSTOP worker",
    strike = function(bank)
      bank.workers[1]:signal "STOP"
      task.sleep(4)
      bank.workers[1]:signal "CONT"
    end,
  },
  {
    name = "flush Redis, and send rows again",
    strike = function(bank)
      flush(bank)
      bank.db:query("UPDATE moonpost_messages SET status = 0 WHERE status = 1 AND seq > ?", bank.sent - 2000)
    end,
  },
}

local Bank = {}
Bank.__index = Bank

-- One worker reaches the database through a proxy.
function Bank.new(seed, pooled)
  local self = setmetatable({ random = Random.new(seed), sent = 0, balances = {} }, Bank)
  self.server, self.redis = databases.server("postgres", { durable = true }), support.servers.redis()
  self.db = databases.connect(self.server.url)
  local url = pooled and databases.pooler(self.server) or self.db.url
  self.link = support.proxy(url)
  self.db:query("CREATE TABLE accounts AS SELECT id, 0::bigint AS cents FROM generate_series(1, " .. ACCOUNTS .. ") id")
  self.db:query "ALTER TABLE accounts ADD PRIMARY KEY (id)"
  self.db:query "CREATE TABLE audit (number integer)"
  self.db:query "CREATE TABLE charged (number integer)"
  local env = { MOONPOST_SQL_URL = url, MOONPOST_REDIS_URL = self.redis.url }
  self.app = support.app(support.read "spec/faults/bank/app.lua", env)
  self.app:ok("schema", "--apply")
  self.app:ok("schema", "--apply", "--inbox")
  self.workers = { self.app:start(), self.app:start { env = { MOONPOST_SQL_URL = self.link.url } } }
  return self
end

function Bank:send(count)
  local random, balances, rows = self.random, self.balances, {}
  for index = 1, count do
    local transfer = { number = self.sent + index, cents = random:between(1, 1000000) }
    transfer.from, transfer.followed = random:between(1, ACCOUNTS), transfer.number % FOLLOWED == 0
    transfer.to = (transfer.from + random:between(0, ACCOUNTS - 2)) % ACCOUNTS + 1
    balances[transfer.from] = (balances[transfer.from] or 0) - transfer.cents
    balances[transfer.to] = (balances[transfer.to] or 0) + transfer.cents
    rows[#rows + 1] = { "transfer", json.encode(transfer) }
    if #rows == 10000 or index == count then
      self.db:query("INSERT INTO moonpost_messages (route, body) VALUES ?", rows)
      rows = {}
    end
  end
  self.sent = self.sent + count
end

-- Waits until this many transactions have committed. Returns false if they stop short of that.
function Bank:await(count)
  local now = task.current().loop.now
  local seen, moved = 0, now()
  while seen < count and now() - moved < STILL_SECONDS do
    task.sleep(0.1 + seen / 200000)
    local read, found = pcall(self.db.value, self.db, "SELECT count(*) FROM moonpost_inbox")
    if read and found > seen then
      seen, moved = found, now()
    end
  end
  return seen >= count
end

-- A copy that is still on its way could commit again.
function Bank:drain()
  support.eventually(function()
    local status = self.app:json("status", "--json")
    local left = status.outbox.records + self.db:value "SELECT count(*) FROM moonpost_messages WHERE status = 0"
    for _, consumer in ipairs(status.consumers) do
      left = left + consumer.ready + consumer.held + consumer.retrying
    end
    return left == 0
  end, "the table and the queues to empty", STILL_SECONDS)
end

-- How many attempts were charged for each reason.
function Bank:charges()
  local counts = {}
  for _, worker in ipairs(self.workers) do
    for reason in worker:log():gmatch 'attempt failed: ([^\n"=]*)' do
      counts[reason] = (counts[reason] or 0) + 1
    end
  end
  return counts
end

function Bank:tally()
  local db, wrong = self.db, 0
  for _, account in ipairs(db:query "SELECT id, cents FROM accounts") do
    wrong = wrong + (account.cents == (self.balances[account.id] or 0) and 0 or 1)
  end
  local audit = db:query("SELECT count(*) AS rows, count(DISTINCT number) AS numbers FROM audit")[1]
  return {
    transfers = self.sent,
    wrong_balances = wrong,
    sends = audit.numbers,
    lost_sends = self.sent // FOLLOWED - audit.numbers,
    doubled_sends = audit.rows - audit.numbers,
    charged = db:value "SELECT count(*) FROM charged",
    charges = self:charges(),
    failed = #self.app:json("failed", "list", "--json"),
  }
end

-- Options: `messages`, `faults`, `seed`, `pooler`; `only`, a set of faults' names; and `on_round(name, recovery)`.
local function run(options)
  local bank, now, deck = Bank.new(options.seed, options.pooler), task.current().loop.now, {}
  local function owed(transfers)
    return transfers + transfers // FOLLOWED
  end
  for round = 1, options.faults do
    for _, fault in ipairs(deck[1] and {} or FAULTS) do
      if not options.only or options.only[fault.name] then
        table.insert(deck, bank.random:between(1, #deck + 1), fault)
      end
    end
    local fault, before = table.remove(deck), bank.sent
    bank:send(options.messages * round // options.faults - before)
    bank:await(owed(before) + (bank.sent - before) // 10)
    fault.strike(bank)
    local ended = now()
    local recovered = bank:await(owed(bank.sent))
    options.on_round(fault.name, recovered and now() - ended)
    if not recovered then
      return bank:tally()
    end
  end
  bank:send(options.messages - bank.sent)
  bank:await(owed(bank.sent))
  bank:drain()
  return bank:tally()
end

return { FAULTS = FAULTS, run = run }
