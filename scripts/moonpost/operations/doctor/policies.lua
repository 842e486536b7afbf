-- Names the broker's policies that harm the app's queues, with the harm.

local Topology = require "moonpost.worker.topology"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local text = require "moonpost.text"

local NAMED_QUEUES, SHORT_CONSUMER_TIMEOUT, DEFAULT_DELIVERY_LIMIT = 3, 300, 20
local EXEMPT = "exempt these queues from the policy"
local OR_LEDGER = ', or set `retry_in = "ledger"`, which needs no wait queues'

---One of the app's queues.
---@class moonpost.JudgedQueue
---@field name string
---@field wait? integer The milliseconds for which a wait queue keeps a message.
---@field consumer? moonpost.ConsumerSpec Whose work queue or wait queue it is.
---@field type? string Absent if it does not exist yet, as are its arguments.
---@field arguments? table
---@field policy? moonpost.BrokerPolicy
---@field operator_policy? moonpost.BrokerPolicy

---@param milliseconds number
---@return string
local function span(milliseconds)
  return duration.format(milliseconds / 1000)
end

---@param queue moonpost.JudgedQueue
---@return string
local function overflow(queue)
  local policy = (queue.operator_policy or { definition = {} }).definition.overflow
    or (queue.policy or { definition = {} }).definition.overflow
  local argument = queue.arguments["x-overflow"]
  return queue.type == "quorum" and policy or argument or policy or "drop-head"
end

---@param _ number
---@param queue moonpost.JudgedQueue
local function length_limit(_, queue)
  if overflow(queue) ~= "drop-head" then
    return "note", "a full queue refuses messages, and a send that is refused for long goes to the failed store"
  elseif queue.wait then
    return "warn", "a full wait queue pushes its oldest messages out early, and may lose them"
  end
  return "fail", "a full queue drops its oldest messages without a word", 'give the policy `overflow: "reject-publish"`'
end

---For each key of a policy: the level, the harm and maybe the advice; or nothing if it does this queue no harm.
---@type table<string, fun(value: any, queue: moonpost.JudgedQueue): string?, string?, string?>
local HARMS = {
  ["max-length"] = length_limit,
  ["max-length-bytes"] = length_limit,
}

HARMS["delivery-limit"] = function(limit, queue)
  if queue.type == "quorum" and limit >= 0 and not queue.wait then
    return "warn",
      "a message is dropped once it has come back more often, as it does when a worker dies or loses its link"
  end
end

function HARMS.expires(milliseconds)
  local harm = "a queue is deleted, with its messages, if no worker runs for %s, or if MOONPOST_REVIEW_INTERVAL (10s "
    .. "by default) is not well below that"
  return "warn", harm:format(span(milliseconds))
end

HARMS["message-ttl"] = function(milliseconds, queue)
  if not queue.wait then
    return "fail", ("a message that is not taken within %s is dropped without a word"):format(span(milliseconds))
  elseif milliseconds < queue.wait then
    return "warn", ("retries and checks come back after %s, before they are due"):format(span(milliseconds))
  end
end

function HARMS.overflow(_, queue)
  if queue.wait and overflow(queue) ~= "reject-publish" then
    return "fail", "a wait queue passes messages on at most once, so a retry or a check can be lost"
  end
end

HARMS["consumer-timeout"] = function(milliseconds, queue)
  local needed = math.max(SHORT_CONSUMER_TIMEOUT, queue.consumer and 2 * queue.consumer.timeout or 0)
  if not queue.wait and milliseconds < needed * 1000 then
    local harm =
      "the broker takes back all that a consumer holds once it has held one message for %s, so handlers run again"
    return "warn", harm:format(span(milliseconds)), ("raise it to %s or more"):format(duration.format(needed))
  end
end

---@param app moonpost.AppSpec
---@return table<string, moonpost.JudgedQueue>
local function queues_of(app)
  local queues = {}
  for _, declaration in ipairs(Topology.plan(app, true)) do
    local item = declaration.item
    if item and item.kind ~= "binding" then
      local consumer = item.target and queues[item.target].consumer or app.consumers[item.consumer]
      local wait = item.target and declaration.fields.arguments["x-message-ttl"]
      queues[item.queue] = { name = item.queue, wait = wait, consumer = consumer }
    end
  end
  return queues
end

---A queue takes the one matching policy of the highest priority, and likewise one operator policy.
---@param management moonpost.Management
---@param all moonpost.BrokerPolicy[]
---@param queues table<string, moonpost.JudgedQueue>
local function match(management, all, queues)
  for _, found in ipairs(management:queues "") do
    local queue = queues[found.name] or {}
    queue.type, queue.arguments = found.type, found.arguments or {}
  end
  for _, policy in ipairs(all) do
    local slot, scope = policy.operator and "operator_policy" or "policy", policy["apply-to"]
    for _, found in ipairs(scope ~= "exchanges" and management:queues(policy.pattern) or {}) do
      local queue = queues[found.name]
      local applies = queue and queue.type and (scope == "all" or scope == "queues" or scope == queue.type .. "_queues")
      if applies and (not queue[slot] or policy.priority > queue[slot].priority) then
        queue[slot] = policy
      end
    end
  end
end

---@param names string[]
---@return string
local function some(names)
  local more = #names > NAMED_QUEUES and (" and %d more"):format(#names - NAMED_QUEUES) or ""
  return table.concat(names, ", ", 1, math.min(#names, NAMED_QUEUES)) .. more
end

---@param policy moonpost.BrokerPolicy
---@param key string
---@param queues table<string, moonpost.JudgedQueue>
---@param findings moonpost.Findings
local function judge(policy, key, queues, findings)
  local value, harmed = policy.definition[key], {}
  for _, name in ipairs(text.keys(queues)) do
    local queue = queues[name]
    if queue.policy == policy or queue.operator_policy == policy then
      local level, harm, advice = HARMS[key](value, queue)
      if harm then
        harmed[harm] = harmed[harm] or { level = level, advice = advice or EXEMPT }
        table.insert(harmed[harm], name)
        harmed[harm].retries = harmed[harm].retries or (queue.wait and queue.consumer)
      end
    end
  end
  for _, harm in ipairs(text.keys(harmed)) do
    local names, kind = harmed[harm], policy.operator and "operator policy" or "policy"
    local message = ("%s %s sets %s: %s on %s: %s"):format(kind, text.quote(policy.name), key, value, some(names), harm)
    findings:add(names.level, "policies", message, names.advice .. (names.retries and OR_LEDGER or ""))
  end
end

---@param queue moonpost.JudgedQueue
---@param version integer
---@param findings moonpost.Findings
local function judge_defaults(queue, version, findings)
  local limited = queue.arguments["x-delivery-limit"]
  for _, policy in pairs { queue.policy, queue.operator_policy } do
    limited = limited or policy.definition["delivery-limit"]
  end
  if version >= 4 and queue.type == "quorum" and not limited then
    local message = "queue %s has RabbitMQ's default delivery limit: it drops a message that comes back over %d times"
    local advice = "give it a policy with a high `delivery-limit`"
    findings:add("warn", "policies", message:format(queue.name, DEFAULT_DELIVERY_LIMIT), advice)
  end
  local timeout = tonumber(queue.arguments["x-consumer-timeout"])
  local level, harm, advice = HARMS["consumer-timeout"](timeout or math.huge, queue)
  if level then
    findings:add("warn", "policies", ("queue %s has x-consumer-timeout: %s"):format(queue.name, harm), advice)
  end
end

---@param management moonpost.Management
---@param app moonpost.AppSpec
---@param version integer
---@param findings moonpost.Findings
local function examine(management, app, version, findings)
  local all, queues, before, risky, absent = management:policies(), queues_of(app), #findings, false, {}
  match(management, all, queues)
  for _, policy in ipairs(all) do
    for _, key in ipairs(text.keys(HARMS)) do
      if policy.definition[key] then
        risky = true
        judge(policy, key, queues, findings)
      end
    end
  end
  for _, name in ipairs(text.keys(queues)) do
    if queues[name].type then
      judge_defaults(queues[name], version, findings)
    else
      absent[#absent + 1] = name
    end
  end
  if risky and absent[1] then
    local message = "could not look at the policies of queues that do not exist yet: " .. some(absent)
    findings:add("note", "policies", message, "run `moonpost declare`, and the doctor again")
  elseif #findings == before then
    findings:add("ok", "policies", "no policy harms the app's queues")
  end
end

local policies = {}

---@param management moonpost.Management? Absent without MOONPOST_MANAGEMENT_URL.
---@param app moonpost.AppSpec
---@param version integer The broker's major version.
---@param findings moonpost.Findings
function policies.examine(management, app, version, findings)
  if not management then
    local message = "could not look at the broker's policies, which can make it drop messages"
    return findings:add("note", "policies", message, "set MOONPOST_MANAGEMENT_URL, as in http://localhost:15672")
  end
  local looked, err = pcall(examine, management, app, version, findings)
  if not looked then
    local message = "could not look at the broker's policies: " .. (errors.is(err) and tostring(err) or error(err, 0))
    findings:add("warn", "policies", message, "correct MOONPOST_MANAGEMENT_URL, or give its user the tag `management`")
  end
end

return policies
