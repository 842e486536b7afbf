-- The failed-queue handler: stores each failure notice with its exact message, and then acks it.
--
-- The same script notes that `on_failed` is owed a call, which failed/hooks.lua makes.

local OwnQueue = require "moonpost.worker.own_queue"
local wire = require "moonpost.message.wire"

local STAGES = { consume = true, publish = true, check = true }
local TEXTS = { "consumer", "queue", "route", "routing_key", "uncertain", "message_id" }

local failed = {}

---@param notice table
---@return boolean
local function well_formed(notice)
  for _, name in ipairs(TEXTS) do
    if notice[name] ~= nil and type(notice[name]) ~= "string" then
      return false
    end
  end
  return STAGES[notice.stage]
    and (notice.stage == "consume") == (notice.consumer ~= nil)
    and type(notice.id) == "string"
    and type(notice.error) == "string"
    and type(notice.digest) == "string"
    and #notice.digest == 14
    and math.type(notice.round or 0) == "integer"
    and (notice.stage ~= "check" or wire.has_check(notice.extras))
end

---@param worker moonpost.Worker
---@return moonpost.OwnQueue
function failed.start(worker)
  return OwnQueue.new(worker, "failed", function(body)
    local notice, reason = wire.open_parcel(body)
    if not (notice and well_formed(notice)) then
      return notice and "it is no failure notice" or reason
    end
    local status = worker.failures:store(notice, body)
    worker.log:debug("failure notice: " .. status, { id = notice.id, consumer = notice.consumer, route = notice.route })
    worker.parts.hooks:expect()
  end)
end

return failed
