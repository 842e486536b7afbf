-- Holds a run that has come to rest to Moonpost's promises, by its history, the broker's record and the failed store.

local History = require "moonpost.simulation.history"
local app = require "moonpost.app"
local key_promises = require "moonpost.simulation.key_promises"
local queues = require "moonpost.message.queues"
local text = require "moonpost.text"
local workflow_promises = require "moonpost.simulation.workflow_promises"

---@class moonpost.simulation.Violation
---@field promise string
---@field message string
---@field id? string The message that it is about.

---@class moonpost.simulation.Evidence
---@field app moonpost.AppSpec
---@field next_app? moonpost.AppSpec
---@field history moonpost.simulation.History
---@field published moonpost.testing.Publish[]
---@field failures moonpost.Failure[]
---@field stalls moonpost.simulation.Span[] When a worker may have been unable to keep its leases.
---@field clock_stepped boolean
---@field now number By the world's clock.

---The evidence, indexed.
---@class moonpost.simulation.Case: moonpost.simulation.Evidence
---@field records table<moonpost.simulation.Story|moonpost.simulation.Send, moonpost.Failure> A `failed` one if there is any.
---@field publishes table<string, moonpost.testing.Publish[]> By id.
---@field violations moonpost.simulation.Violation[]

local promises = {}

---@param case moonpost.simulation.Case
---@param promise string
---@param id string?
---@param format string
---@param ... any
local function broken(case, promise, id, format, ...)
  table.insert(case.violations, { promise = promise, id = id, message = format:format(...) })
end

---@param case moonpost.simulation.Case
---@param subject moonpost.simulation.Story|moonpost.simulation.Send
---@return boolean
local function is_failed(case, subject)
  return case.records[subject] ~= nil and case.records[subject].status == "failed"
end

---@param case moonpost.simulation.Case
---@param story moonpost.simulation.Story
---@return boolean
local function is_settled(case, story)
  local rests = story.commits[1] or story.discarded or story.parked or story.waiting or story.stored
  return rests ~= nil or is_failed(case, story)
end

---@param case moonpost.simulation.Case
---@param send moonpost.simulation.Send
---@return integer queued How many of its publishes reached a queue.
---@return integer refused
local function count_publishes(case, send)
  local route, queued, refused = case.app.routes[send.route], 0, 0
  for _, publish in ipairs(case.publishes[send.id] or {}) do
    if publish.exchange == route.exchange and publish.routing_key == route.routing_key then
      queued, refused = queued + (publish.queues[1] and 1 or 0), refused + (publish.outcome ~= "confirmed" and 1 or 0)
    end
  end
  return queued, refused
end

---@param case moonpost.simulation.Case
local function check_sends(case)
  for _, send in ipairs(case.history.sends) do
    local route, name = case.app.routes[send.route], ("message %s on %s"):format(text.quote(send.id), send.route)
    local record, queued, refused = case.records[send], count_publishes(case, send)
    if send.withheld and not send.offered and queued > 0 then
      broken(case, "only what is committed is sent", send.id, "%s arrived although %s", name, send.withheld)
    elseif send.accepted and not send.cancelled and not is_failed(case, send) then
      if queued == 0 and not send.burst then
        broken(
          case,
          "nothing is lost",
          send.id,
          "%s was accepted, but is in no queue and not in the failed store",
          name
        )
      end
      for _, consumer in ipairs(queued > 0 and app.audience(case.app, route) or {}) do
        if not is_settled(case, case.history:story(consumer.name, route.routing_key, send.id)) then
          broken(case, "nothing is lost", send.id, "%s was accepted, but %s has not settled it", name, consumer.name)
        end
      end
    end
    if record and record.stage == "publish" and route.delivery == "outbox" and refused <= #route.retry then
      broken(case, "an outage costs no attempts", send.id, "%s was given up after %d refusals", name, refused)
    end
  end
end

---A message without an id is known by its body alone. One that has failed without a call is taken on trust.
---@param case moonpost.simulation.Case
---@param consumer string
---@param body string
---@return boolean
local function has_settled_body(case, consumer, body)
  for _, story in ipairs(case.history.stories) do
    if story.consumer == consumer and (story.body or body) == body and is_settled(case, story) then
      return true
    end
  end
  return false
end

---Covers what other clients publish too.
---@param case moonpost.simulation.Case
local function check_arrivals(case)
  local consumers = {}
  for _, version in ipairs { case.app, case.next_app } do
    for name, consumer in pairs(version.consumers) do
      consumers[consumer.queue] = name
    end
  end
  for _, publish in ipairs(case.published) do
    local id = History.id_of(publish)
    for _, queue in ipairs((publish.exchange ~= "" or not publish.machine) and publish.queues or {}) do
      local name = consumers[queue]
      local story = name and id and case.history:story(name, publish.routing_key, id)
      if story then
        story.queued_at = story.queued_at or publish.at
        if not is_settled(case, story) then
          broken(case, "nothing is lost", id, "%s was queued, but is neither done nor failed", History.title(story))
        end
      elseif name and not has_settled_body(case, name, publish.body) then
        local format = "a message without an id was queued, but %s has settled none with its body: %s"
        broken(case, "nothing is lost", nil, format, name, text.quote(publish.body))
      end
    end
  end
end

---@param case moonpost.simulation.Case
local function check_commits(case)
  local staged, refusals = {}, false
  for _, story in ipairs(case.history.stories) do
    for index, commit in ipairs(story.commits) do
      local before = story.commits[index - 1]
      if before and commit.time - before.time < case.app.consumers[story.consumer].dedupe then
        broken(case, "one commit", story.id, "%s was committed twice", History.title(story))
      end
    end
    for _, commits in ipairs { story.waits, story.commits } do
      for _, commit in ipairs(commits) do
        for _, command in ipairs(commit.call.writes) do
          staged[command] = (staged[command] or 0) + 1
        end
      end
    end
  end
  for _, failure in ipairs(case.failures) do
    refusals = refusals or failure.stage == "write"
  end
  for command in pairs(case.history.applied) do
    staged[command] = staged[command] or 0
  end
  for _, command in ipairs(text.keys(staged)) do
    local applied = case.history.applied[command] or 0
    if applied > staged[command] or (applied < staged[command] and not refusals and command:find " ") then
      broken(case, "one commit", nil, "`%s` ran %d times, and was in %d commits", command, applied, staged[command])
    end
  end
end

---@param case moonpost.simulation.Case
local function check_records(case)
  for _, failure in ipairs(case.failures) do
    local story = failure.consumer and case.history:story(failure.consumer, failure.routing_key or "", failure.id)
    if failure.status == "replaying" and not (story and story.parked) then
      local owner = failure.consumer or failure.route
      broken(case, "a replay runs", failure.id, "message %s of %s is left `replaying`", text.quote(failure.id), owner)
    end
  end
  for _, story in ipairs(case.history.stories) do
    local record, last, title = case.records[story], story.calls[#story.calls], History.title(story)
    local commit = story.commits[#story.commits]
    local remembered = commit and record and record.failed_at - commit.time < case.app.consumers[story.consumer].dedupe
    if remembered and record.status == "failed" then
      broken(case, "the failed store tells the truth", story.id, "%s is done, yet listed as failed", title)
    elseif record and record.status == "success" and not (commit or story.waits[1]) then
      broken(case, "the failed store tells the truth", story.id, "%s is listed as a success, yet not done", title)
    end
    -- These two end a message without a call of its handler.
    local uncalled = record and (record.uncertain or record.error:find "died or stalled") or story.parked
    if story.replayed and last and last.began < story.replayed and not (commit or uncalled or story.discarded) then
      broken(case, "a replay runs", story.id, "%s was replayed, but its handler was not called again", title)
    end
    local discarded = story.discarded
    for _, call in ipairs(not story.forgotten and story.calls or {}) do
      if discarded and call.round == discarded.round and call.leased > discarded.moment then
        broken(case, "a discarded replay does not run", story.id, "%s ran after its replay was discarded", title)
      end
    end
  end
end

---A check's record stays `failed` with good reason only if the broker has refused a receipt.
---@param case moonpost.simulation.Case
local function check_receipts(case)
  local receipts = queues.name(case.app.name, "receipts")
  for _, publish in ipairs(case.published) do
    if publish.routing_key == receipts and not publish.queues[1] then
      return
    end
  end
  for _, send in ipairs(case.history.sends) do
    local route = case.app.routes[send.route]
    local answered = is_failed(case, send) and case.records[send].stage == "check" and #route.expect
    for _, consumer in ipairs(answered and app.audience(case.app, route) or {}) do
      local story = case.history:story(consumer.name, route.routing_key, send.id)
      answered = answered - (is_settled(case, story) and 1 or 0)
    end
    if answered == 0 then
      local format = "the check of %s on %s is listed as failed, although every consumer has settled it"
      broken(case, "the failed store tells the truth", send.id, format, text.quote(send.id), send.route)
    end
  end
end

---@param case moonpost.simulation.Case
local function check_attempts(case)
  for _, story in ipairs(case.history.stories) do
    local record, title = case.records[story], History.title(story)
    for _, call in ipairs(story.calls) do
      if call.attempt > call.charges + 1 then
        local format = "%s reached attempt %d after %d failures of its own"
        broken(case, "an outage costs no attempts", story.id, format, title, call.attempt, call.charges)
      end
    end
    local doubted = record and (record.uncertain or record.error:find "uncertain: ")
    -- A workflow can be refused once its handler has ended, for its size or for what a reload has dropped.
    local refused = record and (record.error:find "the handler no longer" or record.error:find "limit of 8 MiB")
    if record and story.calls[1] and not doubted and record.attempts > story.charges + (refused and 1 or 0) then
      local format = "%s was charged %d attempts for %d failures of its own"
      broken(case, "an outage costs no attempts", story.id, format, title, record.attempts, story.charges)
    end
  end
end

---@param case moonpost.simulation.Case
---@param story moonpost.simulation.Story
local function check_steps(case, story)
  local keys, happened = {}, {}
  if story.steps[1] and not is_settled(case, story) then
    local format = "%s ran a step under an id that did not last, so the step's record cannot be found again"
    broken(case, "a step keeps its key", story.id, format, History.title(story))
  end
  for _, run in ipairs(story.steps) do
    local name, title = run.name, ("step %s of %s"):format(text.quote(run.name), History.title(story))
    keys[name], happened[name] = keys[name] or run.key, (happened[name] or 0) + (run.failed and 0 or 1)
    if keys[name] ~= run.key then
      broken(case, "a step keeps its key", story.id, "%s got two idempotency keys", title)
    elseif (story.finished[name] or math.huge) < run.call.leased then
      broken(case, "a finished step is not run again", story.id, "%s ran again after it was recorded", title)
    elseif run.once and happened[name] > 1 + story.reruns then
      broken(case, "a once step is not repeated", story.id, "%s ran again although it may have happened", title)
    end
  end
end

local CHECKS = { check_sends, check_arrivals, check_commits, check_records, check_receipts, check_attempts }

---@param evidence moonpost.simulation.Evidence
---@return moonpost.simulation.Violation[]
function promises.check(evidence)
  local case = setmetatable({ records = {}, publishes = {}, violations = {} }, { __index = evidence }) --[[@as any]]
  local history = evidence.history
  for _, failure in ipairs(evidence.failures) do
    local subject = failure.stage == "consume"
        and history:story(failure.consumer, failure.routing_key or "", failure.id)
      or (failure.route and history:send(failure.route, failure.id))
    if subject and not is_failed(case, subject) then
      case.records[subject] = failure
    end
  end
  for _, publish in ipairs(evidence.published) do
    local id = History.id_of(publish) or ""
    case.publishes[id] = case.publishes[id] or {}
    table.insert(case.publishes[id], publish)
  end
  for _, check in ipairs(CHECKS) do
    check(case)
  end
  key_promises(case, broken)
  workflow_promises(case, broken)
  for _, story in ipairs(history.stories) do
    -- A message that comes again after the dedupe window is a new one, whose steps are forgotten too.
    local commit, last = story.commits[1], story.calls[#story.calls]
    local reborn = commit and last.began_at - commit.at >= case.app.consumers[story.consumer].dedupe
    if not (reborn or story.commits[2] or story.forgotten) then
      check_steps(case, story)
    end
  end
  return case.violations
end

return promises
