-- Runs one webhook's `verify` on strangers' requests, so that neither it nor they can harm anything else.

local redact = require "moonpost.webhooks.redact"

-- Half of the listener's places, so that a `verify` that hangs leaves room for the other webhooks.
local AT_ONCE = 128
-- Strangers decide how often a `verify` raises, and must not be able to flood the log.
local LOG_LINES, LOG_SECONDS = 10, 60

---@class moonpost.Verifier
---@field private name string
---@field private loop moonpost.Loop
---@field private log moonpost.Log
---@field private share moonpost.Share Its own, so that a `verify` that spins rests while the consumers have work.
---@field private running integer
---@field private lines integer Logged or left out since `lines_since`.
---@field private lines_since number
local Verifier = {}
Verifier.__index = Verifier

---@param name string
---@param loop moonpost.Loop
---@param log moonpost.Log
---@param shares moonpost.Shares
---@return moonpost.Verifier
function Verifier.new(name, loop, log, shares)
  local self = { name = name, loop = loop, log = log, share = shares:new_share(), running = 0 }
  self.lines, self.lines_since = 0, -math.huge
  return setmetatable(self, Verifier)
end

---Logs an error about a request, without what may be secret.
---@param message string
---@param generation moonpost.Generation
---@param request moonpost.Request
function Verifier:complain(message, generation, request)
  local fields = { webhook = self.name }
  if self.loop.now() - self.lines_since >= LOG_SECONDS then
    fields.not_logged = self.lines > LOG_LINES and self.lines - LOG_LINES or nil
    self.lines, self.lines_since = 0, self.loop.now()
  end
  self.lines = self.lines + 1
  if self.lines <= LOG_LINES then
    self.log:error(redact(message, generation.secrets, request), fields)
  end
end

---@param generation moonpost.Generation
---@param hook moonpost.WebhookSpec
---@param request moonpost.Request
---@return string|integer|true|nil id True asks for a new one.
---@return moonpost.WebhookOutcome? refusal
function Verifier:verify(generation, hook, request)
  if self.running >= AT_ONCE then
    return nil, "unavailable"
  end
  local share, scope, headers = self.share, generation:scope(hook.timeout), {}
  for name, value in pairs(request.headers) do
    headers[name] = value
  end
  local shown = { headers = headers, body = request.body, query = request:query_values(), target = request.target }
  self.running, share.busy, scope.share = self.running + 1, true, share
  while share.resting do
    share.rested:wait()
  end
  local ok, id = generation:call(scope, hook.verify, shown)
  self.running = self.running - 1
  share.busy = self.running > 0
  if not ok then
    self:complain("verify failed: " .. id.text, generation, request)
    return nil, "error"
  elseif id == true or type(id) == "number" or (type(id) == "string" and id ~= "") then
    return id
  end
  self.log:debug("verify rejected a request", { webhook = self.name })
  return nil, "rejected"
end

return Verifier
