local bank = require "bank"

---@param msg moonpost.Message
return function(msg)
  local order = msg.data
  if not order.cents then
    return msg:reject "the order has no amount"
  end

  -- A step that has succeeded is not run again. If it raises, the message is retried.
  local payment = msg:step("charge", function(idempotency_key)
    return bank.charge(order.card, idempotency_key)
  end)

  -- These two happen together with the message's done mark: once, or not at all.
  msg:write("INCRBY", "shop:revenue", order.cents)
  msg:send("order.paid", { id = order.id, payment = payment }, { id = order.id })
end
