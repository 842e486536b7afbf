-- Delivers the webhook, and then has the partner text the customer.

local moonpost = require "moonpost"
local signature = require "signature"

local PARTNER = os.getenv "PARTNER_URL" or "https://partner.test"
local SECRET = moonpost.secret "PARTNER_SECRET"

return function(msg)
  local order = msg.data

  -- The partner drops a repeat that has the same key, so this step is safe to try again.
  local shipment = msg:step("webhook", function(key)
    local body = moonpost.json.encode { order = order.id }
    local headers = signature.headers(SECRET, key, moonpost.time(), body)
    headers["Idempotency-Key"], headers["Content-Type"] = key, "application/json"
    local response = moonpost.http.post(PARTNER .. "/shipments", { body = body, headers = headers, accept = { 422 } })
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
