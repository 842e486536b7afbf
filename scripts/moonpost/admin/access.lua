-- Who may use the HTTP side: where it listens, the token, and the defences against other sites' pages.

local errors = require "moonpost.errors"
local native = require "moonpost.native"
local reply = require "moonpost.admin.reply"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local LOOKUP_SECONDS = 10

---@class moonpost.AccessPolicy
---@field name string The host as it was written.
---@field address string
---@field port integer
---@field token? string Its digest.

local access = {}

---@param address string Numeric.
---@return boolean
local function loopback(address)
  return address == "::1" or address:find "^127%.%d+%.%d+%.%d+$" ~= nil
end

---@param worker moonpost.Worker
---@param name string
---@return string address An IPv4 one, if the name has both kinds.
local function resolve(worker, name)
  if name:find ":" or name:find "^%d+%.%d+%.%d+%.%d+$" then
    return name
  end
  local loop, waiter = worker.loop, {}
  local id = loop:watch(function()
    task.wake(waiter, true)
  end)
  local lookup <close> = worker.host.resolver.lookup(id, name)
  local found, reason = task.wait(waiter, LOOKUP_SECONDS)
  loop:unwatch(id)
  if found then
    found, reason = lookup:result()
  end
  for _, address in ipairs(found or {}) do
    if not address:find ":" then
      return address
    end
  end
  return found and found[1] or errors.raise("invalid", "MOONPOST_ADMIN: cannot find %s: %s", text.quote(name), reason)
end

---Raises for a setting that is wrong or unsafe.
---@param worker moonpost.Worker
---@param setting string
---@return moonpost.AccessPolicy
function access.policy(worker, setting)
  local name, digits = setting:match "^%[([%x:.]+)%]:(%d+)$"
  if not name then
    name, digits = setting:match "^([%w._-]*):(%d+)$"
  end
  local port, token = math.tointeger(tonumber(digits)), worker:setting "ADMIN_TOKEN"
  if not port or port > 65535 then
    errors.raise("invalid", 'MOONPOST_ADMIN: %s is not host:port (try "127.0.0.1:8479")', text.quote(setting))
  elseif token and token:find "[^ -~]" then
    errors.raise("invalid", "MOONPOST_ADMIN_TOKEN must be one line of ASCII (try `openssl rand -hex 24`)")
  end
  local address = name == "" and "0.0.0.0" or resolve(worker, name)
  if not (token or loopback(address)) then
    local advice = "set MOONPOST_ADMIN_TOKEN, or listen on 127.0.0.1"
    errors.raise("refused", "MOONPOST_ADMIN: %s reaches beyond loopback, which needs a token (%s)", setting, advice)
  end
  return { name = name:lower(), address = address, port = port, token = token and native.digest(token) }
end

---Compares digests, and all of their bytes, so the time says nothing of the token or its length.
---@param digest string
---@param given string
---@return boolean
local function is_token(digest, given)
  local other, difference = native.digest(given), 0
  for index = 1, #digest do
    difference = difference | (digest:byte(index) ~ other:byte(index))
  end
  return difference == 0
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
  local proxied = policy.token and site == "same-origin" -- A proxy may have rewritten Host.
  return origin ~= nil and not proxied and origin:lower():match "^https?://(.+)$" ~= host
end

---Raises for a request that may not go on.
---@param policy moonpost.AccessPolicy
---@param request moonpost.Request
function access.check(policy, request)
  local headers = request.headers
  local host = (headers.host or ""):lower()
  if not request.guarded then
    return
  elseif policy.token then
    if not is_token(policy.token, (headers.authorization or ""):match "^[Bb][Ee][Aa][Rr][Ee][Rr] +(.*)$" or "") then
      reply.refuse(401, "unauthorized", "this needs the header `Authorization: Bearer` with MOONPOST_ADMIN_TOKEN")
    end
  elseif not own_host(policy, host) then
    local advice = "use localhost, or set MOONPOST_ADMIN_TOKEN"
    reply.refuse(403, "forbidden", "without a token, the host %s is not served (%s)", text.quote(host), advice)
  end
  if other_site(policy, headers, host) then
    reply.refuse(403, "forbidden", "another site's page may not use this API")
  end
end

return access
