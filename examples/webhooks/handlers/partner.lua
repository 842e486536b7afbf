-- Delivers the webhook, and then has the partner text the customer.

local moonpost = require "moonpost"

local PARTNER = os.getenv "PARTNER_URL" or "https://partner.test"

return function(msg)
  local order = msg.data

  -- The partner drops a repeat that has the same key, so this step is safe to try again.
  local shipment = msg:step("webhook", function(key)
    local response = moonpost.http.post(PARTNER .. "/shipments", {
      json = { order = order.id },
      headers = { ["Idempotency-Key"] = key },
      accept = { 422 },
    })
    if response.status == 422 then
      return msg:reject("the partner will not take it: " .. response.body)
    end
    return response.data
  end)

  -- This call takes no key, and a second text would annoy. If its outcome is unknown, an operator decides.
  msg:step("text", function()
    moonpost.http.post(PARTNER .. "/texts", { form = { to = order.phone, shipment = shipment.id } })
  end, { once = true })
end
