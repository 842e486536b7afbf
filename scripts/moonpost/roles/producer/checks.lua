-- Check delivery on the sender's side: a check goes to a wait queue, and the message to its exchange.

local Check = require "moonpost.message.check"
local Parcel = require "moonpost.message.parcel"
local errors = require "moonpost.errors"
local queues = require "moonpost.message.queues"

---Gives the name of the wait queue that leads to `target` after `seconds`, once that queue exists.
---@alias moonpost.WaitQueueFor fun(target: string, seconds: number, deadline: number?): string?, moonpost.Error?

---@class moonpost.Checks
---@field app_name string
---@field log moonpost.Log
---@field publisher moonpost.Publisher
---@field wait_queue_for moonpost.WaitQueueFor
local Checks = {}
Checks.__index = Checks

---@param needs { app_name: string, log: moonpost.Log, publisher: moonpost.Publisher, wait_queue_for: moonpost.WaitQueueFor }
---@return moonpost.Checks
function Checks.new(needs)
  return setmetatable(needs, Checks) --[[@as moonpost.Checks]]
end

---Publishes one of a message's checks to the wait queue for its delay, and waits for the confirm.
---@param envelope moonpost.Envelope
---@param number integer
---@param deadline? number
---@return true?
---@return moonpost.Error?
function Checks:schedule(envelope, number, deadline)
  local target, seconds = queues.name(self.app_name, "checks"), envelope.check.after[number]
  local sent, err
  -- A wait queue that an operator has deleted is declared again for the second try.
  for _ = 1, 2 do
    local queue
    queue, err = self.wait_queue_for(target, seconds, deadline)
    if queue then
      sent, err = self.publisher:send(Parcel.address(queue, Check.write(envelope, number)), deadline)
    end
    if not (err and err.code == "refused") then
      break
    end
  end
  return sent, err
end

---Asks a producer to send a message again, or, after the last check, to decide its fate.
---@param envelope moonpost.Envelope
---@param number integer Of the check that went unanswered.
---@param deadline? number
---@return true?
---@return moonpost.Error?
function Checks:command(envelope, number, deadline)
  local command = Parcel.address(queues.name(self.app_name, "resend"), Check.write(envelope, number))
  return self.publisher:send(command, deadline)
end

---Publishes a message and its first check together. Once the check is confirmed the message cannot be lost, so a
---refusal of the message itself only means that it arrives later, by a resend.
---@param envelope moonpost.Envelope
---@param deadline? number
---@return true?
---@return moonpost.Error?
function Checks:send(envelope, deadline)
  local publisher = self.publisher
  local early = not envelope.hollow and publisher:await_room() and publisher:begin(envelope)
  local scheduled, err = self:schedule(envelope, 1, deadline)
  if not scheduled then
    ---@cast err moonpost.Error
    return nil, errors.new(err.code, err.message, { uncertain = err.uncertain or early ~= false })
  elseif envelope.hollow then
    return self:command(envelope, 0, deadline)
  end
  local sent, refusal = publisher:send(envelope, deadline, early or nil)
  if not sent then
    local message = "only the check got through, so a resend will follow: " .. tostring(refusal)
    self.log:warn(message, { id = envelope.id, route = envelope.route })
  end
  return true
end

return Checks
