-- `./dev faults`: runs a storm, and prints its tally.

local CATALOGUE = require "spec.faults.catalogue"
local argparse = require "argparse"
local bank = require "spec.faults.bank"
local errors = require "moonpost.errors"
local storm = require "spec.faults.storm"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local function whole(least, most)
  return function(word)
    local number = word:find "^%d+$" and math.tointeger(tonumber(word))
    if number and number >= least and number <= most then
      return number
    end
    return nil, ("%q is not a whole number from %d to %d"):format(word, least, most)
  end
end

local function say(format, ...)
  io.stdout:write(format:format(...), "\n"):flush()
end

local parser = argparse("./dev faults", "Sends messages through real workers and servers while faults strike them.")
parser:option("--messages", "How many messages to send.", "100000"):convert(whole(1000, 10000000))
parser:option("--faults", "How many faults strike.", "28"):convert(whole(0, 1000))
parser:option("--seed", "Picks the faults and their order.", "1"):convert(whole(0, math.maxinteger))
parser:option("--only", "A fault to deal, by its name in the output. Without this, all are."):count "*"
parser:flag("--sql", "Move money between accounts in PostgreSQL, under faults of its own.")
parser:flag("--pooler", "With --sql, the workers reach PostgreSQL through PgBouncer.")
local parsed, options = parser:pparse { ... }
if not parsed then
  errors.raise("usage", "%s (see ./dev faults --help)", options)
elseif options.pooler and not options.sql then
  errors.raise("usage", "--pooler needs --sql")
elseif options.messages < 10 * options.faults then
  errors.raise("usage", "%d faults need at least %d messages", options.faults, 10 * options.faults)
end

local known, only = {}, {}
for _, fault in ipairs(options.sql and bank.FAULTS or CATALOGUE) do
  known[fault.name] = true
end
for _, name in ipairs(options.only) do
  only[name] = known[name]
    or errors.raise("usage", "unknown fault %s (%s)", text.quote(name), text.suggest(name, known))
end
options.only, options.harsh = next(only) and only or nil, true

local now = task.current().loop.now
local started = now()
function options.on_round(names, recovery)
  local outcome = recovery and ("recovered in %4.1fs"):format(recovery) or "never recovered   "
  say("%5.0fs  %s  %s", now() - started, outcome, names)
end

if options.sql then
  local tally = bank.run(options)
  say("\nseed %d: %.0fs", options.seed, now() - started)
  for _, row in ipairs {
    { "transfers", tally.transfers },
    { "wrong balances", tally.wrong_balances },
    { "staged sends committed", tally.sends },
    { "staged sends lost", tally.lost_sends },
    { "staged sends committed twice", tally.doubled_sends },
    { "transfers charged an attempt", tally.charged },
    { "failed for good", tally.failed },
  } do
    say("%-32s %8d", row[1], row[2])
  end
  for _, reason in ipairs(text.keys(tally.charges)) do
    say("%8d charged: %s", tally.charges[reason], reason)
  end
  local faulty = tally.wrong_balances + tally.lost_sends + tally.doubled_sends + tally.failed > 0
  return faulty and errors.raise("failed", "the accounts are not exact") or 0
end

local tally = storm(options)
local times = tally.recoveries
table.sort(times)
say("\nseed %d: %d faults in %.0fs", options.seed, tally.faults, now() - started)
for _, row in ipairs {
  { "accepted", tally.accepted },
  { "committed once", tally.committed },
  { "rejected as planned, and stored", tally.rejected },
  { "failed otherwise, and stored", tally.failed },
  { "lost", tally.lost },
  { "double commits", tally.doubled },
  { "double commits, without an id", tally.anonymous_doubled },
  { "repeated handler runs", tally.repeated },
  { "claims left for the sweep", tally.leftovers or 0 },
  { "sent with a key", tally.keys.sent or 0 },
  { "debounced bursts", tally.keys.bursts or 0 },
  { "most runs of a key at once", tally.keys.at_once or 0 },
  { "most starts of a key in 1s", tally.keys.in_a_second or 0 },
  { "broken promises about keys", #tally.keys },
  { "orders of the checkout", tally.checkout.orders or 0 },
  { "paid in time, and served", tally.checkout.served or 0 },
  { "faults in its books", #tally.checkout },
} do
  say("%-32s %8d", row[1], row[2])
end
if times[1] then
  say("time to recover, over %d rounds: median %.1fs, longest %.1fs", #times, times[(#times + 1) // 2], times[#times])
end
if tally.stuck or tally.examples[1] then
  errors.raise(
    "failed",
    "%s",
    (tally.stuck and "the work did not resume\n" or "") .. table.concat(tally.examples, "\n")
  )
end
