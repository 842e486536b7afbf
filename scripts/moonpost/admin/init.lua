-- A worker's HTTP side: listens, screens each request, runs its route as a task, and turns errors into replies.

local Jobs = require "moonpost.admin.jobs"
local Monitor = require "moonpost.admin.monitor"
local Request = require "moonpost.admin.request"
local access = require "moonpost.admin.access"
local errors = require "moonpost.errors"
local reply = require "moonpost.admin.reply"
local routes = require "moonpost.admin.routes"

-- There are more connections than requests at work, so that the health routes answer while those all wait for a server.
local CONNECTIONS, AT_WORK = 384, 256
local CLIENT_SECONDS, BODY_ROOM, COMMAND_BYTES = 10, 64 << 20, 1 << 20

---@class moonpost.Admin: moonpost.Part
---@field url string
---@field worker moonpost.Worker
---@field monitor moonpost.Monitor
---@field jobs moonpost.Jobs
---@field package policy moonpost.AccessPolicy
---@field package server moonpost.HttpServer
---@field package watch integer
---@field package at_work integer
---@field package changing integer Those of them that a clean stop waits for.
---@field package held integer The bytes of their bodies.
local Admin = {}
Admin.__index = Admin

---Raises if it cannot, or must not, listen there.
---@param worker moonpost.Worker
---@param setting string As in MOONPOST_ADMIN.
---@param any_port? boolean Take a free port if that one is taken.
---@return moonpost.Admin
function Admin.open(worker, setting, any_port)
  local loop, policy = worker.loop, access.policy(worker, setting)
  local self = setmetatable({ worker = worker, policy = policy, at_work = 0, changing = 0, held = 0 }, Admin)
  self.watch = loop:watch(function()
    for arrival in self.server.next, self.server do
      loop:spawn(self.serve, self, arrival)
    end
  end)
  local function listen(port)
    local room = math.max(BODY_ROOM, worker.app.limits.body)
    local options =
      { address = policy.address, port = port, connections = CONNECTIONS, seconds = CLIENT_SECONDS, room = room }
    return worker.host.admin.listen(self.watch, options)
  end
  local server, port = listen(policy.port)
  if not server and any_port then
    server, port = listen(0)
  end
  if not server then
    loop:unwatch(self.watch)
    errors.raise("refused", "MOONPOST_ADMIN: cannot listen on %s: %s (choose another address or port)", setting, port)
  end
  self.server = server --[[@as moonpost.HttpServer]]
  self.url = ("http://%s:%d/"):format(policy.address:find ":" and "[" .. policy.address .. "]" or policy.address, port)
  self.monitor, self.jobs = Monitor.start(worker), Jobs.new(worker)
  return self
end

---Raises for a request that must not run. A body is only read once its head has passed this.
---@package
---@param request moonpost.Request
---@param dropped string?
---@return moonpost.AdminRoute
---@return string[] arguments
---@return integer limit For the body.
function Admin:screen(request, dropped)
  if dropped == "headers" then
    reply.refuse(431, "limit", "the request has more than 100 headers")
  end
  access.check(self.policy, request)
  local route, arguments = routes.find(request)
  local limit = route.message and self.worker.app.limits.body or COMMAND_BYTES
  local setting, trouble = route.message and " (limits.body)" or "", self.worker.ledger.redis.link.trouble
  if dropped == "limit" or (tonumber(request.headers["content-length"]) or 0) > limit then
    reply.refuse(413, "limit", "the body is over the limit of %d bytes%s", limit, setting)
  elseif
    dropped
    or (request.guarded and self.at_work >= AT_WORK)
    or (request.body ~= "" and self.held >= BODY_ROOM)
  then
    reply.refuse(503, "busy", "this worker has too many requests at work (try again shortly)")
  elseif request.guarded and self.worker.stopping then
    reply.refuse(503, "unavailable", "this worker is stopping (try another)")
  elseif route.redis and trouble then
    reply.refuse(503, "unavailable", "%s", trouble.message)
  end
  return route, arguments, limit
end

---@param err any
---@return any
local function traced(err)
  return errors.is(err) and err or debug.traceback(tostring(err), 2)
end

---@package
---@param arrival moonpost.Arrival
---@return moonpost.Reply? answer Nothing if the body is still to come.
function Admin:answer(arrival)
  local request = Request.new(arrival)
  local route, arguments, limit = self:screen(request, arrival.dropped)
  if not arrival.body then
    return self.server:admit(arrival.ticket, limit)
  end
  local function count(sign)
    self.at_work, self.held = self.at_work + sign, self.held + sign * #request.body
    self.changing = self.changing + (request.method == "GET" and 0 or sign)
  end
  count(1)
  local _ <close> = setmetatable({}, {
    __close = function()
      count(-1)
    end,
  })
  return route.run(self, request, table.unpack(arguments))
end

---@package
---@param arrival moonpost.Arrival
function Admin:serve(arrival)
  local ok, answer = xpcall(self.answer, traced, self, arrival) ---@type boolean, any
  if not ok and not errors.is(answer) then
    self.worker.log:error("an HTTP request met a fault in Moonpost: " .. answer)
    answer = errors.new("internal", "this request met a fault in Moonpost (see the worker's log)")
  end
  answer = not ok and reply.error(answer) or answer
  if answer then
    self.server:reply(arrival.ticket, answer.status, answer.headers, answer.body)
  end
end

---The health routes answer until `close`.
function Admin:stop()
  self.monitor:stop()
end

---@return boolean
function Admin:idle()
  return self.changing == 0 and self.jobs.running == 0
end

function Admin:close()
  self.server:close()
  self.worker.loop:unwatch(self.watch)
end

return Admin
