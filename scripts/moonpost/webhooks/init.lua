-- Webhooks: POST /NAME becomes a message on a route, if the app's `verify` vouches for it.
--
-- Anyone on the internet may call, so no reply quotes an error or names a server, a route or another webhook.

local Listener = require "moonpost.admin.listener"
local Verifier = require "moonpost.webhooks.verifier"
local native = require "moonpost.native"
local outgoing = require "moonpost.message.outgoing"
local reply = require "moonpost.admin.reply"
local text = require "moonpost.text"

---@alias moonpost.WebhookOutcome "accepted"|"rejected"|"error"|"too_large"|"unavailable"

---@class moonpost.Webhooks: moonpost.Part
---@field listener moonpost.Listener
---@field private worker moonpost.Worker
---@field private verifiers table<string, moonpost.Verifier> By webhook, through all generations.
local Webhooks = {}
Webhooks.__index = Webhooks

---Does not listen yet.
---@param worker moonpost.Worker
---@return moonpost.Webhooks
function Webhooks.new(worker)
  local self = setmetatable({ worker = worker, verifiers = {} }, Webhooks)
  self.listener = Listener.new(worker.loop, worker.log, function(request)
    return self:find(request)
  end)
  return self
end

---Raises if it cannot listen there.
---@param worker moonpost.Worker
---@param setting string As in MOONPOST_WEBHOOKS.
---@param any_port? boolean Take a free port if that one is taken.
---@return moonpost.Webhooks
function Webhooks.open(worker, setting, any_port)
  local self = Webhooks.new(worker)
  self.listener:listen(Listener.place(worker.loop, "MOONPOST_WEBHOOKS", setting), worker.app.limits.body, any_port)
  return self
end

---@package
---@param request moonpost.Request
---@return moonpost.Target
function Webhooks:find(request)
  local events, generation = self.worker.events, self.worker.generation
  local hook = generation.app.webhooks[native.url_decode(request.path:match "^/(.*)$" or "")]
  if not hook then
    reply.refuse(404, "missing", "there is no such webhook")
  elseif request.method ~= "POST" then
    reply.wrong_method("a webhook", "POST")
  end
  return {
    limit = hook.max_size,
    refused = function(status)
      events:emit("webhook", hook.name, status == 413 and "too_large" or "unavailable")
    end,
    run = function()
      local outcome, id = self:receive(generation, hook, request)
      events:emit("webhook", hook.name, outcome)
      if outcome == "unavailable" then
        reply.refuse(503, "unavailable", "the request cannot be taken now (send it again)")
      end
      if not id then
        return reply.json({ error = { code = "unauthorized", message = "the request was not verified" } }, 401)
      end
      return reply.json({ id = text.utf8(id) }, 202)
    end,
  }
end

---@param hook moonpost.WebhookSpec
---@param request moonpost.Request
---@param id string|integer|true
---@return moonpost.SendOptions
local function options_of(hook, request, id)
  local given, headers = request.headers, {}
  for _, name in ipairs(hook.headers) do
    headers[name] = given[name]
  end
  return {
    id = id ~= true and id or nil,
    headers = next(headers) and headers,
    properties = { content_type = given["content-type"], content_encoding = given["content-encoding"] },
  }
end

---@private
---@param generation moonpost.Generation The request stays with it through a reload.
---@param hook moonpost.WebhookSpec
---@param request moonpost.Request
---@return moonpost.WebhookOutcome
---@return string? id If it was accepted.
function Webhooks:receive(generation, hook, request)
  local worker = self.worker
  self.verifiers[hook.name] = self.verifiers[hook.name]
    or Verifier.new(hook.name, worker.loop, worker.log, worker.shares)
  local verifier = self.verifiers[hook.name]
  local id, refusal = verifier:verify(generation, hook, request)
  if not id then
    return refusal --[[@as moonpost.WebhookOutcome]]
  end
  local options = options_of(hook, request, id)
  local built, envelope = pcall(outgoing.envelope, worker, generation.app, hook.route, request.body, options)
  if not built then
    verifier:complain("a verified request makes no message: " .. tostring(envelope), generation, request)
    return "error"
  end
  local _, err = worker.producer:send(envelope)
  if err then
    verifier:complain("a verified request got 503: " .. err.message, generation, request)
    return "unavailable"
  end
  return "accepted", envelope.id
end

function Webhooks:stop()
  self.listener:stop()
end

---@return boolean
function Webhooks:idle()
  return self.listener:idle()
end

function Webhooks:close()
  self.listener:close()
end

return Webhooks
