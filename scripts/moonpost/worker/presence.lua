-- A worker's heartbeat in Redis: tells how it is doing, and hears of pauses and reload requests.

local Condition = require "moonpost.async.condition"
local json = require("moonpost.native").json
local reload = require "moonpost.worker.reload"
local text = require "moonpost.text"

local BEAT_SECONDS, LASTS_SECONDS = 1, 6

---@class moonpost.WorkerReport
---@field id string
---@field host string
---@field pid integer
---@field version? string
---@field file? string The absolute path of its app.lua.
---@field roles string[]
---@field generation integer
---@field release? string Moonpost 0.1 does not say.
---@field previous? { release: string, replaced_at: number } What a rollback would return to.
---@field changed_file? string A file of its release that is no longer what it has loaded.
---@field canary? moonpost.CanaryReport
---@field started_at number
---@field links table<string, { up: boolean, blocked: boolean?, error: string? }>
---@field consumers table<string, moonpost.ConsumerReport>
---@field settled { done: integer, retried: integer, failed: integer } By all its consumers, since it started.
---@field webhooks? table<string, table<string, integer>> If it listens: the answers of each webhook, by outcome.
---@field spans? moonpost.SpanReport
---@field declares? string The inventory's ids of its app's queues and bindings. Moonpost 0.1 does not say.
---@field starved? string[] The queues from which it gets nothing although they are not empty.
---@field refusal? string Why the broker does not take its app's topology.
---@field reload? { token: string, done: boolean, error: string? } The newest request that it has seen.
---@field reload_error? string Why its last reload was refused, whatever asked for it.

---@class moonpost.Presence
---@field reload_error? string
---@field heard boolean It has heard from Redis, and so knows what is paused.
---@field paused table<string, true>
---@field package worker moonpost.Worker
---@field package wanted moonpost.Condition
---@field package started_at number
---@field package reload? { token: string, done: boolean, error: string? }
---@field package changed? boolean
local Presence = {}
Presence.__index = Presence

---@param worker moonpost.Worker
---@return moonpost.Presence
function Presence.new(worker)
  return setmetatable(
    { worker = worker, heard = false, paused = {}, wanted = Condition.new(), started_at = worker.host.time() },
    Presence
  )
end

---@return moonpost.WorkerReport
function Presence:report()
  local worker, links = self.worker, {}
  for _, link in ipairs(worker:all_links()) do
    local trouble = link.trouble
    links[link.name] =
      { up = not trouble, blocked = trouble and trouble.blocked, error = trouble and text.utf8(trouble.message) }
  end
  local source, files = worker.options.app, worker.host.files
  local file = files and type(source) == "string" and files.absolute(source)
  local settled = { done = 0, retried = 0, failed = 0 }
  for _, tally in pairs(worker.tally.consumers) do
    for outcome, count in pairs(settled) do
      settled[outcome] = count + tally.outcomes[outcome]
    end
  end
  local consumers = worker.parts.consumers and worker.parts.consumers:report() or {}
  for _, consumer in pairs(self.heard and {} or consumers) do
    consumer.waiting = nil -- It only waits to hear what is paused.
  end
  local report = {
    id = worker.id,
    host = text.utf8(worker.host.hostname),
    pid = worker.host.pid,
    version = worker.host.system and worker.host.system.version,
    file = file and text.utf8(file) or nil,
    roles = json.array(worker.roles),
    generation = worker.generation.number,
    started_at = self.started_at,
    links = links,
    consumers = consumers,
    settled = settled,
    spans = worker.spans:report(),
    reload = self.reload,
    reload_error = self.reload_error,
  }
  if worker.webhooks then
    report.webhooks = {}
    for name in pairs(worker.app.webhooks) do
      report.webhooks[name] = worker.tally.webhooks[name] or {}
    end
  end
  worker.upkeep:add_to(report)
  worker.releases:add_to(report)
  return report
end

---Makes the next beat come at once.
function Presence:refresh()
  self.changed = true
  self.wanted:notify()
end

---@package
---@param request moonpost.ReloadRequest
function Presence:take_reload(request)
  local answer = { token = request.token, done = false }
  self.reload = answer
  self.worker.loop:spawn(function()
    local _, err = reload.answer(self.worker, request)
    answer.done, answer.error = true, err and text.clip(err.message, 4000)
    self:refresh()
  end)
end

---Tells the other workers now.
---@param deadline? number
function Presence:beat(deadline)
  local worker, asked_at = self.worker, self.worker.loop.now()
  local news = worker.control:announce(worker.id, self:report(), LASTS_SECONDS, deadline)
  if not news or worker.stopping then
    return
  end
  local paused = {}
  for _, name in ipairs(news.paused) do
    paused[name] = true
  end
  local request = news.reload
  if request and not self.heard then
    self.reload = { token = request.token, done = true } -- It is older than this worker's code.
  elseif request and not (self.reload and self.reload.token == request.token) then
    self:take_reload(request)
  end
  local canary = worker.releases:hear(news.canary, asked_at + news.canary_lasts, not self.heard)
  if canary then
    worker.loop:spawn(reload.try, worker, canary)
  end
  self.paused, self.heard = paused, true
  worker.lines:hear(news.lines)
  worker.workflows:hear(news.workflows)
  if worker.parts.consumers then
    worker.parts.consumers:review()
    worker.parts.schedules:hear(news.timers)
  end
end

---@param now? boolean Redis is there, so wait for the first beat.
function Presence:start(now)
  local worker = self.worker
  if now then
    self:beat(worker.loop.now() + BEAT_SECONDS)
  end
  worker.loop:spawn(function()
    while not worker.stopping do
      if self.heard and not self.changed then
        self.wanted:wait(BEAT_SECONDS, true)
      end
      self.changed = false
      if not worker.stopping then
        self:beat()
      end
    end
  end)
end

function Presence:leave()
  local worker = self.worker
  self.wanted:notify()
  if self.heard and not worker.ledger.redis.link.trouble then
    worker.control:announce(worker.id, nil, 0, worker.loop.now() + 0.5)
  end
end

return Presence
