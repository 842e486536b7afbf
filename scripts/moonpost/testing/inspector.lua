-- What a spec asks about an app: outcomes, failures and sends. It reads the servers directly, so no time passes and an
-- outage is no obstacle.

local Claims = require "moonpost.ledger.claims"
local Failures = require "moonpost.ledger.failures"
local Headers = require "moonpost.message.headers"
local Ledger = require "moonpost.ledger"
local content = require "moonpost.message.body"
local errors = require "moonpost.errors"
local failed_store = require "moonpost.operations.failures"
local list = require "moonpost.testing.list"
local listing = require "moonpost.ledger.line_listing"
local native = require "moonpost.native"
local text = require "moonpost.text"

---@class moonpost.testing.Outcome
---@field status "pending"|"parked"|"running"|"retrying"|"deferred"|"waiting"|"lost"|"done"|"undone"|"cancelled"|"failed"|"replaying"|"discarded"
---@field attempts integer Those that counted, since the last replay.
---@field runs integer How often the handler began, whatever came of it.
---@field duplicates integer Deliveries that were dropped because it was done.
---@field error? string That of the last attempt that failed.
---@field retry_in? number Seconds, while it is retrying or deferred.
---@field deferrals? integer While it is deferred.
---@field wait? moonpost.testing.Wait While it is waiting.
---@field reason? string Why it was undone.

---@class moonpost.testing.Wait
---@field name string
---@field kind "sleep"|"wait"|"gather"
---@field events? string[]
---@field key? string
---@field ends_in? number Seconds until the sleep ends, or until the timeout.

---@class moonpost.testing.Sent
---@field id string
---@field route string
---@field routing_key string
---@field body string
---@field data any The JSON in the body, if there is any.
---@field headers table<string, any>
---@field properties moonpost.Properties
---@field time number The virtual Unix time of its last publish.
---@field status "confirmed"|"nacked"|"returned" "returned" means that no queue is bound to the route.

---What workers have told of one message. The ledger forgets all but the done mark at the commit, and that too in time.
---@class moonpost.testing.Story
---@field digest string
---@field routing_key string
---@field runs integer
---@field duplicates integer
---@field attempt integer
---@field done? boolean
---@field ending? moonpost.Ending
---@field error? string

---@class moonpost.testing.Inspector
---@field private redis moonpost.testing.Redis
---@field private stories table<string, moonpost.testing.Story[]> By consumer and id.
local Inspector = {}
Inspector.__index = Inspector

---@param redis moonpost.testing.Redis
---@return moonpost.testing.Inspector
function Inspector.new(redis)
  return setmetatable({ redis = redis, stories = {} }, Inspector)
end

---@param event string
---@param consumer string
---@param delivery moonpost.Delivery
---@param detail any
function Inspector:note(event, consumer, delivery, detail)
  local key = consumer .. " " .. (delivery.name or delivery.id)
  local stories = self.stories[key] or {}
  local story = list.filter(stories, function(known)
    return known.digest == delivery.digest
  end)[1]
  if not story then
    story = { digest = delivery.digest, routing_key = delivery.routing_key, runs = 0, duplicates = 0, attempt = 0 }
    self.stories[key], stories[#stories + 1] = stories, story
  end
  if event == "started" then
    story.runs, story.attempt, story.done, story.ending = story.runs + 1, detail, false, nil
  elseif event == "kept" then
    story.done = true
  elseif event == "done" or event == "duplicate" then
    story.ending = event == "done" and delivery.attempt and delivery.attempt.ending or story.ending
    story.done, story.duplicates = story.done or not detail, story.duplicates + (event == "done" and 0 or 1)
  elseif event == "retried" or event == "failed" then
    story.error = detail.text
  end
end

---A stand-in for the worker whose ledger goes straight to Redis.
---@param worker moonpost.Worker
---@return moonpost.Worker
function Inspector:reader(worker)
  local direct = {}
  function direct.call(_, request)
    local command = request.command
    if request.source then
      return self.redis:call("EVAL", request.source, table.unpack(command, 3))
    end
    return self.redis:call(table.unpack(command)) or false
  end
  local ledger = Ledger.new(direct --[[@as any]], worker.app, worker.loop, worker.log, worker.ids)
  return setmetatable({ ledger = ledger, failures = Failures.new(ledger) }, { __index = worker }) --[[@as any]]
end

---@param worker moonpost.Worker
---@param consumer string
---@param id string
---@param routing_key? string
---@return moonpost.testing.Outcome
function Inspector:outcome(worker, consumer, id, routing_key)
  local stories = list.filter(self.stories[consumer .. " " .. id] or {}, function(story)
    return story.routing_key == (routing_key or story.routing_key)
  end)
  local story, other = stories[1], stories[2]
  if not story then
    return { status = "pending", attempts = 0, runs = 0, duplicates = 0 }
  elseif other then
    local format = "id %s came as %s and as %s: give the routing key as the third argument of t:outcome"
    errors.raise("invalid", format, text.quote(id), text.quote(story.routing_key), text.quote(other.routing_key))
  end
  local reader = self:reader(worker)
  local state = Claims.inspect(reader.ledger, consumer, story.digest) --[[@as moonpost.ClaimState]]
  local record = reader.failures:get(Failures.ref(consumer, story.digest))
  local outcome = { attempts = state.attempts, runs = story.runs, duplicates = story.duplicates, error = story.error }
  if state.done or story.done then
    outcome.status, outcome.attempts = story.ending and story.ending.kind or "done", story.attempt
    outcome.reason = story.ending and story.ending.reason
  elseif state.waiting then
    local wait = state.wait --[[@as moonpost.JournalEntry]]
    outcome.status, outcome.wait =
      "waiting", { name = wait.name, kind = wait.kind, events = wait.events, key = wait.key }
    outcome.wait.ends_in = state.wait_ends_in
  elseif record and record.status == "failed" then
    outcome.status, outcome.error = "failed", record.error
  elseif record and record.status == "replaying" and record.round > state.round then
    outcome.status, outcome.attempts = "replaying", 0
  elseif state.lease > 0 then
    outcome.status = "running"
  elseif state.lost then
    outcome.status = "lost"
  elseif state.known then
    outcome.status, outcome.retry_in = state.deferring and "deferred" or "retrying", state.retry_in
    outcome.deferrals = state.deferring and state.deferred.count or nil
  elseif listing.search(reader.ledger, consumer, story.digest, math.huge, math.huge)[1] then
    outcome.status = "parked"
  else
    outcome.status = "discarded"
  end
  return outcome
end

---@param worker moonpost.Worker
---@param filter moonpost.FailureFilter
---@return moonpost.Failure[] failures Oldest first.
function Inspector:failures(worker, filter)
  local reader, found = self:reader(worker), {}
  for page in failed_store.pages(reader, filter) do
    for _, record in ipairs(page) do
      table.insert(found, 1, failed_store.detail(reader, record))
    end
  end
  return found
end

---A refused publish and its retries are one send.
---@param app moonpost.AppSpec
---@param route moonpost.RouteSpec
---@param publishes moonpost.testing.Publish[] Those of the app's workers.
---@param epoch number
---@return moonpost.testing.Sent[]
function Inspector.sent(app, route, publishes, epoch)
  local sent, unconfirmed = {}, {}
  for _, publish in ipairs(publishes) do
    local properties = publish.exchange == route.exchange
      and publish.routing_key == route.routing_key
      and native.amqp.decode_properties(publish.properties, false, 255)
    if properties and not Headers.is_copy(properties) then
      local id = properties.message_id or ""
      local index = unconfirmed[id] or #sent + 1
      unconfirmed[id] = publish.outcome ~= "confirmed" and index or nil
      sent[index] = {
        id = id,
        route = route.name,
        routing_key = route.routing_key,
        body = publish.body,
        data = content.decode(publish.body, publish.properties, app.limits),
        headers = Headers.visible(properties).headers,
        properties = properties,
        time = epoch + publish.at,
        status = publish.outcome,
      }
    end
  end
  return sent
end

return Inspector
