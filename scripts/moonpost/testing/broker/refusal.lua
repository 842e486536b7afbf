-- How the in-memory broker says no: with the reply codes and the wording of RabbitMQ.

local NAMES = {
  [403] = "ACCESS_REFUSED",
  [404] = "NOT_FOUND",
  [405] = "RESOURCE_LOCKED",
  [406] = "PRECONDITION_FAILED",
  [503] = "COMMAND_INVALID",
  [504] = "CHANNEL_ERROR",
  [530] = "NOT_ALLOWED",
  [540] = "NOT_IMPLEMENTED",
}
local MAX_TEXT = 255

---A code from 500 on closes the connection, and a lower one the channel.
---@class moonpost.testing.Refusal
---@field reply_code integer
---@field reply_text string

local refusal = {}

---@param code integer
---@param format string
---@param ... any
function refusal.raise(code, format, ...)
  local words = NAMES[code] .. " - " .. format:format(...)
  error({ reply_code = code, reply_text = #words > MAX_TEXT and words:sub(1, MAX_TEXT - 3) .. "..." or words }, 0)
end

---Refuses what RabbitMQ can do and this broker cannot.
---@param broker moonpost.testing.Broker
---@param what string
function refusal.lack(broker, what)
  local words = "the test kit's broker lacks " .. what
  broker.world:lack(words)
  refusal.raise(540, "%s", words)
end

---@param kind "queue"|"exchange"
---@param name string
---@return string
function refusal.name(kind, name)
  return ("%s '%s' in vhost '/'"):format(kind, name)
end

return refusal
