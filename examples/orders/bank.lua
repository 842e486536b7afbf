-- Stands in for a payment service. It declines a card as many times as the Redis hash `bank:declines` says.

local moonpost = require "moonpost"

local bank = {}

---@param card string
---@param idempotency_key string
---@return string payment
function bank.charge(card, idempotency_key)
  if tonumber(moonpost.redis.call("HGET", "bank:declines", card) or 0) > 0 then
    moonpost.redis.call("HINCRBY", "bank:declines", card, -1)
    error("the bank declined card " .. card, 0)
  end
  return "payment-" .. idempotency_key:sub(1, 8)
end

return bank
