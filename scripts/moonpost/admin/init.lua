-- A worker's admin side: the dashboard, the metrics and the API, each for those who may use it.

local Jobs = require "moonpost.admin.jobs"
local Listener = require "moonpost.admin.listener"
local Monitor = require "moonpost.admin.monitor"
local access = require "moonpost.admin.access"
local reply = require "moonpost.admin.reply"
local routes = require "moonpost.admin.routes"

local COMMAND_BYTES = 1 << 20

---@class moonpost.Admin: moonpost.Part
---@field url string
---@field worker moonpost.Worker
---@field monitor moonpost.Monitor
---@field jobs moonpost.Jobs
---@field package policy moonpost.AccessPolicy
---@field package listener moonpost.Listener
local Admin = {}
Admin.__index = Admin

---Raises if it cannot, or must not, listen there.
---@param worker moonpost.Worker
---@param setting string As in MOONPOST_ADMIN.
---@param any_port? boolean Take a free port if that one is taken.
---@return moonpost.Admin
function Admin.open(worker, setting, any_port)
  local place = Listener.place(worker.loop, "MOONPOST_ADMIN", setting)
  local self = setmetatable({ worker = worker, policy = access.policy(worker, place) }, Admin)
  self.listener = Listener.new(worker.loop, worker.log, function(request)
    return self:find(request)
  end)
  self.listener:listen(place, worker.app.limits.body, any_port)
  self.url, self.monitor, self.jobs = self.listener.url, Monitor.start(worker), Jobs.new(worker)
  return self
end

---@package
---@param request moonpost.Request
---@return moonpost.Target
function Admin:find(request)
  local rights = access.check(self.policy, request)
  local route, arguments = routes.find(request)
  access.permit(rights, route)
  local trouble = route.redis and self.worker.ledger.redis.link.trouble
  if trouble then
    reply.refuse(503, "unavailable", "%s", trouble.message)
  end
  return {
    limit = (route.message or route.edit) and self.worker.app.limits.body or COMMAND_BYTES,
    limit_name = (route.message or route.edit) and "limits.body" or nil,
    always = not request.guarded,
    run = function()
      return route.run(self, request, table.unpack(arguments))
    end,
  }
end

---The health routes answer until `close`.
function Admin:stop()
  self.listener:stop()
  self.monitor:stop()
end

---@return boolean
function Admin:idle()
  return self.listener:idle() and self.jobs.running == 0
end

function Admin:close()
  self.listener:close()
end

return Admin
