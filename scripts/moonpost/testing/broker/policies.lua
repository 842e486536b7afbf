-- The in-memory broker's policies, and which value counts when a queue's argument and a policy both give one.

local errors = require "moonpost.errors"
local text = require "moonpost.text"

---@class moonpost.testing.Policy
---@field name? string A policy takes the place of an earlier one of the same name.
---@field pattern? string A Lua pattern for the queues' names. Without it, all queues match.
---@field priority? integer Of the policies that match a queue, only the highest applies. 0 by default.
---@field operator? boolean An operator policy applies beside the ordinary one, and the lower of two numbers wins.
---@field [string] any The definition, by RabbitMQ's keys.

local OPTIONS = { name = true, pattern = true, priority = true, operator = true }

local function argument_wins(argument)
  return argument
end

local function policy_wins_if_quorum(argument, policy, quorum)
  return quorum and policy or argument
end

local function lower_wins(argument, policy)
  return math.min(argument, policy)
end

---@type table<string, fun(argument: any, policy: any, quorum: boolean): any>
local WINNER = {
  ["dead-letter-exchange"] = argument_wins,
  ["dead-letter-routing-key"] = argument_wins,
  ["dead-letter-strategy"] = argument_wins,
  ["delivery-limit"] = lower_wins,
  expires = lower_wins,
  ["max-length"] = lower_wins,
  ["max-length-bytes"] = lower_wins,
  ["message-ttl"] = lower_wins,
  overflow = policy_wins_if_quorum,
}

local policies = {}

---@param policy moonpost.testing.Policy
function policies.check(policy)
  for _, key in ipairs(text.keys(policy)) do
    if not (OPTIONS[key] or WINNER[key]) then
      errors.raise("invalid", "the test kit knows no policy key %s (%s)", text.quote(key), text.suggest(key, WINNER))
    end
  end
end

---@param all moonpost.testing.Policy[]
---@param name string
---@param operator boolean
---@return moonpost.testing.Policy
local function applying(all, name, operator)
  local best
  for _, policy in ipairs(all) do
    local matches = (policy.operator or false) == operator and name:find(policy.pattern or "")
    if matches and (not best or (policy.priority or 0) >= (best.priority or 0)) then
      best = policy
    end
  end
  return best or {}
end

---@param all moonpost.testing.Policy[]
---@param queue moonpost.testing.Queue
---@return table<string, any> settings Those in force, by their policy keys.
function policies.settings(all, queue)
  local ordinary, operator, settings = applying(all, queue.name, false), applying(all, queue.name, true), {}
  for key, winner in pairs(WINNER) do
    local argument, policy = queue.arguments["x-" .. key], operator[key] or ordinary[key]
    if winner == lower_wins and operator[key] and ordinary[key] then
      policy = math.min(operator[key], ordinary[key])
    end
    settings[key] = argument and policy and winner(argument, policy, queue.quorum) or argument or policy
  end
  if not queue.quorum then
    settings["delivery-limit"], settings["dead-letter-strategy"] = nil, nil
  end
  return settings
end

return policies
