-- The failed-queue handler: stores each failure notice with its exact message, and then acks it.
--
-- The same script notes that `on_failed` is owed a call, which failed/hooks.lua makes.

local Notice = require "moonpost.message.notice"
local OwnQueue = require "moonpost.worker.own_queue"

local failed = {}

---@param worker moonpost.Worker
---@return moonpost.OwnQueue
function failed.start(worker)
  return OwnQueue.new(worker, "failed", function(body)
    local notice, reason = Notice.read(body)
    if not notice then
      return reason
    end
    local status = worker.failures:store(notice, body)
    worker.log:debug("failure notice: " .. status, { id = notice.id, consumer = notice.consumer, route = notice.route })
    worker.events:emit "hook_owed"
  end)
end

return failed
