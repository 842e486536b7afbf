-- Signs a webhook, and checks the signature of one. The id and the time are signed along with the body.

local moonpost = require "moonpost"

local crypto = moonpost.crypto

-- A captured request is refused once it is this old. Until then its id makes it a duplicate.
local TOLERANCE_SECONDS = 300

local signature = {}

local function mac(secret, id, timestamp, body)
  return "v1," .. crypto.base64(crypto.hmac("sha256", secret, ("%s.%s."):format(id, timestamp) .. body))
end

-- The headers of a request that is sent at `time`.
function signature.headers(secret, id, time, body)
  local timestamp = tostring(math.floor(time))
  return {
    ["webhook-id"] = id,
    ["webhook-timestamp"] = timestamp,
    ["webhook-signature"] = mac(secret, id, timestamp, body),
  }
end

-- Returns the event's id if the request is genuine and recent.
function signature.verify(secret, request)
  local headers = request.headers
  local id, timestamp = headers["webhook-id"], (headers["webhook-timestamp"] or ""):match "^%d+$"
  if not (id and timestamp) or math.abs(moonpost.time() - tonumber(timestamp)) > TOLERANCE_SECONDS then
    return false
  end
  return crypto.equal(mac(secret, id, timestamp, request.body), headers["webhook-signature"]) and id
end

return signature
