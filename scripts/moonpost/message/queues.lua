-- The names of an app's queues.

local duration = require "moonpost.duration"

local queues = {}

---What Moonpost's own queues are for.
queues.OWN = { "failed", "checks", "receipts", "resend" }

---@param app_name string
---@param purpose string A consumer's name, or one of `OWN`.
---@return string
function queues.name(app_name, purpose)
  return app_name .. "." .. purpose
end

---@param queue string
---@param seconds number
---@return string name Of the wait queue that leads back to `queue` after this long.
function queues.wait(queue, seconds)
  return queue .. ".wait." .. duration.format(seconds)
end

---@param queue string
---@return string name Of the exclusive queue that its sole reader holds as a lock.
function queues.reader(queue)
  return queue .. ".reader"
end

---@param app_name string
---@param worker_id string
---@return string name Of the exclusive queue to which the replies to that worker's requests come.
function queues.replies(app_name, worker_id)
  return app_name .. ".replies." .. worker_id
end

return queues
