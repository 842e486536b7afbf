-- Numbered messages through real workers, and a tally of them that reads none of Moonpost's counters: what `send`
-- accepted, against what the commits staged and what the failed store lists.

local checkout = require "spec.faults.checkout"
local mix = require "spec.faults.workload.mix"
local support = require "spec.support"
local task = require "moonpost.async.task"

local SETTLE_SECONDS, LIST_SECONDS = 120, 5

local Load = {}
Load.__index = Load

-- Options: `env`, the servers' URLs; `lease`; `partitions`; `retry_in`; `harsh`, which adds messages without ids, slow
-- retries, a breaker, a rate limit and a neighbour; `keys`, which adds the work of keys.lua and checkout.lua; and `redis()`, which gives the URL at which the commits can be read
-- now. Without `redis` the app stages no writes, as on Redis Cluster, and its staged sends are the commits.
function Load.new(options)
  local settings = "return { cluster = %s, partitions = %d, lease = %q, retry_in = %q, harsh = %s, keys = %s }"
  local files = {
    ["settings.lua"] = settings:format(
      not options.redis,
      options.partitions or 1,
      options.lease or "2s",
      options.retry_in or "queue",
      options.harsh,
      options.keys
    ),
  }
  for _, name in ipairs { "app.lua", "sender.lua", "insist.lua", "journal.lua", "mix.lua", "keyed.lua" } do
    files[name] = support.read("spec/faults/workload/" .. name)
  end
  checkout.add_files(files)
  local self =
    setmetatable({ app = support.app(files, options.env), redis = options.redis, harsh = options.harsh }, Load)
  self.released, self.numbers, self.settled, self.offsets = 0, {}, 0, {}
  self.follows, self.follow_ids, self.failed = {}, {}, {}
  self.ran, self.run_count, self.repeated = {}, 0, 0
  self.app:ok "declare"
  return self
end

function Load:worker(env)
  return self.app:spawn("run", { env = env })
end

function Load:sender(env)
  return self.app:spawn("exec", "sender.lua", { env = env })
end

-- Lets the sender send this many more.
function Load:release(count)
  self.released = self.released + count
  assert(os.rename(self.app:write("limit.new", self.released), self.app.folder .. "/limit"))
end

-- Calls back with each entry that a journal has gained.
function Load:read(name, format, take)
  local size, offset = format:packsize(), self.offsets[name] or 0
  local entries = support.read(self.app.folder .. "/" .. name, offset)
  for at = 1, #entries - size + 1, size do
    take(format:unpack(entries, at))
  end
  self.offsets[name] = offset + #entries // size * size
end

function Load:accepted()
  local numbers = self.numbers
  self:read("accepted", "I4", function(number)
    numbers[#numbers + 1] = number
  end)
  return #numbers
end

function Load:runs()
  local ran = self.ran
  self:read("runs", "I4", function(number)
    self.repeated, self.run_count, ran[number] = self.repeated + (ran[number] and 1 or 0), self.run_count + 1, true
  end)
  return self.run_count
end

function Load:await_accepted(count)
  support.eventually(function()
    return self:accepted() >= count
  end, ("%d accepted messages"):format(count), SETTLE_SECONDS)
end

function Load:read_failed()
  for _, record in ipairs(self.app:json("failed", "list", "--json")) do
    if record.status == "failed" then
      self.failed[tonumber(record.id) or record.id] = record
    end
  end
end

-- A function from a number to how often its staged write, and how often its staged send, took effect.
function Load:commits()
  local follows, ids, bytes = self.follows, self.follow_ids, nil
  self:read("follows", "I4c36", function(number, id)
    follows[number], ids[id] = (follows[number] or 0) + (ids[id] and 0 or 1), true
  end)
  if self.redis then
    self.call = self.call and self.url == self.redis() and pcall(self.call, "PING") and self.call or nil
    self.url = self.redis()
    self.call = self.call or support.redis(self.url)
    bytes = self.call("GET", self.app.name .. ":commits") or ""
  end
  return function(number)
    local sends = follows[number] or 0
    local writes = not bytes and sends or bytes:byte(number + 1) or 0
    return writes, (not bytes or mix.followed(number)) and sends or writes
  end
end

-- Waits until the first `count` accepted messages, by default all that are released, are committed or have failed.
-- Those that are meant to fail or to be slow are left to the tally. Returns false after `seconds` in which none moved.
function Load:settle(count, seconds)
  local now = task.current().loop.now
  local moved, listed = now(), now()
  count = count or self.released
  while self.settled < count and now() - moved < (seconds or SETTLE_SECONDS) do
    task.sleep(0.05)
    local read, commits = pcall(self.commits, self)
    for index = self.settled + 1, read and self:accepted() or 0 do
      local number = self.numbers[index]
      local later = mix.rejected(number) or (self.harsh and mix.slow(number))
      if math.min(commits(number)) == 0 and not (later or self.failed[number]) then
        break
      end
      self.settled, moved, listed = index, now(), now()
    end
    if now() - listed > LIST_SECONDS then
      pcall(self.read_failed, self)
      listed = now()
    end
  end
  return self.settled >= count
end

-- Gives copies that are still on their way the time to arrive, since a late one could commit again.
function Load:drain()
  support.eventually(function()
    local status = self.app:json("status", "--json")
    local left = status.outbox.records + status.failed.queued
    for _, consumer in ipairs(status.consumers) do
      left = left + consumer.ready + consumer.running + consumer.retrying
    end
    return left == 0
  end, "the queues and the outbox to empty", SETTLE_SECONDS)
end

function Load:count()
  self:read_failed()
  self:runs()
  local commits = self:commits()
  local tally = { accepted = self:accepted(), committed = 0, rejected = 0, failed = 0, lost = 0, doubled = 0 }
  tally.repeated, tally.never_run, tally.examples, tally.anonymous_doubled = self.repeated, 0, {}, 0
  for _, number in ipairs(self.numbers) do
    local writes, sends = commits(number)
    local record = self.failed[number]
    if self.harsh and mix.anonymous(number) and writes > 1 then
      -- Only a message with an id is promised one commit.
      writes, sends, tally.anonymous_doubled = 1, 1, tally.anonymous_doubled + 1
    end
    local outcome = math.max(writes, sends) > 1 and "doubled"
      or record and (mix.rejected(number) and record.error:find "as planned" and "rejected" or "failed")
      or math.min(writes, sends) == 1 and "committed"
      or "lost"
    tally[outcome] = tally[outcome] + 1
    tally.never_run = tally.never_run + (self.ran[number] and 0 or 1)
    if outcome ~= "committed" and outcome ~= "rejected" and #tally.examples < 10 then
      table.insert(tally.examples, ("%d %s %s"):format(number, outcome, record and record.error or ""))
    end
  end
  return tally
end

-- Each accepted message counts under one of `committed`, `rejected` (as planned), `failed` (otherwise), `doubled` and
-- `lost`. `repeated` counts handler runs past a message's first, the planned retries apart. A message that seems lost
-- has `seconds` to turn up.
function Load:tally(seconds)
  self:drain()
  local now = task.current().loop.now
  local deadline, tally = now() + (seconds or 30), self:count()
  while tally.lost > 0 and now() < deadline do
    task.sleep(0.5)
    tally = self:count()
  end
  return tally
end

-- How many messages the ledger still has a claim or notes of, once each failure is discarded.
function Load:leftovers()
  self.app:ok("failed", "discard", "--all")
  local call, digests, count = support.redis(self.redis()), {}, 0
  for _, key in ipairs(call("KEYS", ("{%s:*}:claims:*"):format(self.app.name))) do
    for _, digest in ipairs(call("HKEYS", key)) do
      digests[digest] = true
    end
  end
  for _, key in ipairs(call("KEYS", ("{%s:*}:notes:*"):format(self.app.name))) do
    digests[key:sub(-14)] = true
  end
  for _ in pairs(digests) do
    count = count + 1
  end
  return count
end

return Load
