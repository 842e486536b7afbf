-- Who may use the HTTP side: where it listens, the tokens, and the defences against other sites' pages.

local errors = require "moonpost.errors"
local native = require "moonpost.native"
local reply = require "moonpost.admin.reply"
local text = require "moonpost.text"

local TOKENS = { all = "ADMIN_TOKEN", read = "ADMIN_READ_TOKEN", send = "ADMIN_SEND_TOKEN" }

---@alias moonpost.Rights table<"all"|"read"|"send", true>

---@class moonpost.AccessPolicy
---@field name string The host as it was written.
---@field tokens? table<string, string> Their digests, by the right that each gives. Absent if there is none.

local access = {}

---@param address string Numeric.
---@return boolean
local function loopback(address)
  return address == "::1" or address:find "^127%.%d+%.%d+%.%d+$" ~= nil
end

---Raises for settings that are wrong or unsafe.
---@param worker moonpost.Worker
---@param place moonpost.ListenPlace
---@return moonpost.AccessPolicy
function access.policy(worker, place)
  local tokens = {}
  for _, right in ipairs(text.keys(TOKENS)) do
    local token = worker:setting(TOKENS[right])
    if token and token:find "[^ -~]" then
      errors.raise("invalid", "MOONPOST_%s must be one line of ASCII (try `openssl rand -hex 24`)", TOKENS[right])
    end
    tokens[right] = token and native.digest(token)
    if token and right ~= "all" and tokens[right] == tokens.all then
      errors.raise(
        "invalid",
        "MOONPOST_%s is the same as MOONPOST_ADMIN_TOKEN, so it could do everything",
        TOKENS[right]
      )
    end
  end
  if not (next(tokens) or loopback(place.address)) then
    local advice = "set MOONPOST_ADMIN_TOKEN, or listen on 127.0.0.1"
    errors.raise(
      "refused",
      "MOONPOST_ADMIN: %s reaches beyond loopback, which needs a token (%s)",
      place.setting,
      advice
    )
  end
  return { name = place.name, tokens = next(tokens) and tokens }
end

---Another site can point a name of its own at 127.0.0.1, and its page is then of our origin. The name gives it away.
---@param policy moonpost.AccessPolicy
---@param host string
---@return boolean
local function own_host(policy, host)
  local name = host:match "^%[(.*)%]:?%d*$" or host:match "^([^:]*):?%d*$" or "?"
  return name == "" or name == "localhost" or name == policy.name or loopback(name)
end

---Browsers say whose page makes a request, and pages cannot change that. Other clients say nothing.
---@param policy moonpost.AccessPolicy
---@param headers table<string, string>
---@param host string
---@return boolean
local function other_site(policy, headers, host)
  local site, origin = headers["sec-fetch-site"], headers.origin
  if site and site ~= "same-origin" and site ~= "none" then
    return true
  end
  local proxied = policy.tokens and site == "same-origin" -- A proxy may have rewritten Host.
  return origin ~= nil and not proxied and origin:lower():match "^https?://(.+)$" ~= host
end

---Raises for a request that may not go on.
---@param policy moonpost.AccessPolicy
---@param request moonpost.Request
---@return moonpost.Rights
function access.check(policy, request)
  local headers, rights = request.headers, { all = true }
  local host = (headers.host or ""):lower()
  if not request.guarded then
    return rights
  elseif policy.tokens then
    -- Digests are compared, so the time says nothing of a token's length either.
    local given = native.digest((headers.authorization or ""):match "^[Bb][Ee][Aa][Rr][Ee][Rr] +(.*)$" or "")
    rights = {}
    for right, digest in pairs(policy.tokens) do
      rights[right] = native.crypto.equal(digest, given) or nil
    end
    if not next(rights) then
      reply.refuse(401, "unauthorized", "this needs the header `Authorization: Bearer` with MOONPOST_ADMIN_TOKEN")
    end
  elseif not own_host(policy, host) then
    local advice = "use localhost, or set MOONPOST_ADMIN_TOKEN"
    reply.refuse(403, "forbidden", "without a token, the host %s is not served (%s)", text.quote(host), advice)
  end
  if other_site(policy, headers, host) then
    reply.refuse(403, "forbidden", "another site's page may not use this API")
  end
  return rights
end

---Raises for a route that a narrower token does not open.
---@param rights moonpost.Rights
---@param route moonpost.AdminRoute
function access.permit(rights, route)
  local needed = route.message and "send" or route[1] == "GET" and "read" or "all"
  if not (rights.all or rights[needed]) then
    reply.refuse(403, "forbidden", "this token may not do that (use MOONPOST_%s)", TOKENS[needed])
  end
end

return access
