-- Crashes that a spec has ordered for a place in a handler, and the events that set them off.

local schema = require "moonpost.app.schema"
local task = require "moonpost.async.task"

---@class moonpost.testing.CrashOptions
---@field consumer? string Any by default.
---@field step? string Without it, the place is the handler as a whole.
---@field wait? string In place of a step: the commit that begins this wait. "before" is not for it.
---@field at? "before"|"unrecorded"|"after" Before the code runs; once it has run and before the ledger knows, which is the default; or once the ledger knows.
---@field times? integer 1 by default.

local check = schema.record {
  consumer = { schema.text(1, 100) },
  step = { schema.text(1, 110) },
  wait = { schema.text(1, 100) },
  at = { schema.choice("before", "unrecorded", "after"), default = "unrecorded" },
  times = { schema.integer(1, math.maxinteger), default = 1 },
}

local STEP_EVENTS = { before = "step", unrecorded = "step_ended", after = "step_recorded" }
local WAIT_EVENTS = { unrecorded = "ended", after = "waiting" }
local HANDLER_EVENTS = { before = "started", unrecorded = "ended", after = "done" }

---@class moonpost.testing.Crashes
---@field private orders { consumer: string?, step: string?, wait: string?, event: string, times: integer, fired: boolean? }[]
local Crashes = {}
Crashes.__index = Crashes

---@return moonpost.testing.Crashes
function Crashes.new()
  return setmetatable({ orders = {} }, Crashes)
end

---@param options moonpost.testing.CrashOptions
function Crashes:order(options)
  local order = check(options, "t:crash")
  order.event = (order.step and STEP_EVENTS or order.wait and WAIT_EVENTS or HANDLER_EVENTS)[order.at]
    or schema.refuse("t:crash.at", 'a wait has no code to be before (try "unrecorded")')
  self.orders[#self.orders + 1] = order
end

---Called in the task that handles the message. If a crash is due, it does not return.
---@param event string
---@param delivery moonpost.Delivery
---@param detail any
---@param crash fun()
function Crashes:trigger(event, delivery, detail, crash)
  local consumer, wait = delivery.consumer, delivery.attempt and delivery.attempt.wait
  for _, order in ipairs(self.orders) do
    local here = order.event == event and (order.consumer or consumer) == consumer and (order.step or detail) == detail
    if here and (not order.wait or (wait and wait.entry.name == order.wait)) and order.times > 0 then
      order.times, order.fired = order.times - 1, true
      crash()
      task.wait {}
    end
  end
end

---@return string? description Of a crash whose place no handler has reached.
function Crashes:missed()
  for _, order in ipairs(self.orders) do
    if not order.fired then
      return ("%s of %s"):format(
        order.step and ('step "%s"'):format(order.step)
          or order.wait and ('wait "%s"'):format(order.wait)
          or "the handler",
        order.consumer or "any consumer"
      )
    end
  end
  return nil
end

return Crashes
