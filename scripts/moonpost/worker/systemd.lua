-- Tells systemd how a worker is doing. Without NOTIFY_SOCKET, nothing is sent.

local text = require "moonpost.text"

-- What a stop may take past the app's `shutdown`: flushing the outbox, and closing the connections.
local CLOSING_SECONDS, STATUS_BYTES = 15, 300

---@class moonpost.Systemd
---@field private worker moonpost.Worker
---@field private was_ready? boolean
local Systemd = {}
Systemd.__index = Systemd

---@private
---@param status string
---@param ... string Further assignments.
function Systemd:notify(status, ...)
  local worker = self.worker
  local socket = worker.host.getenv "NOTIFY_SOCKET"
  if socket and socket ~= "" then
    local state = table.concat({ "STATUS=" .. text.line(text.clip(status, STATUS_BYTES)), ... }, "\n")
    local sent, reason = worker.host.system.notify(socket, state)
    if not sent then
      worker.log:warn(("cannot notify systemd: %s (check NOTIFY_SOCKET)"):format(reason))
    end
  end
end

---@param worker moonpost.Worker
---@return moonpost.Systemd
function Systemd.start(worker)
  local self = setmetatable({ worker = worker }, Systemd)
  self:notify "Waiting for RabbitMQ and Redis"
  return self
end

---@param refusal? moonpost.Error That of the last reload.
function Systemd:ready(refusal)
  local worker = self.worker
  local status = ("Running app %s, generation %d"):format(worker.app.name, worker.generation.number)
  self.was_ready = true
  self:notify(refusal and status .. "; reload refused: " .. refusal.message or status, "READY=1")
end

function Systemd:reloading()
  if self.was_ready and not self.worker.stopping then
    self:notify("Reloading", "RELOADING=1", ("MONOTONIC_USEC=%d"):format(math.floor(self.worker.host.now() * 1e6)))
  end
end

---@param refusal? moonpost.Error
function Systemd:reloaded(refusal)
  if self.was_ready and not self.worker.stopping then
    self:ready(refusal)
  end
end

function Systemd:stopping()
  local microseconds = math.floor((self.worker.app.shutdown + CLOSING_SECONDS) * 1e6)
  self:notify("Letting handlers finish", "STOPPING=1", ("EXTEND_TIMEOUT_USEC=%d"):format(microseconds))
end

return Systemd
