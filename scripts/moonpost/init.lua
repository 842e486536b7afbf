-- The public API: `require "moonpost"`. Every call raises a moonpost.Error when it fails.

local guard = require "moonpost.app.guard"
local outgoing = require "moonpost.message.outgoing"
local sending = require "moonpost.api.sending"
local tasks = require "moonpost.api.tasks"

---A number and a unit, which is `ms`, `s`, `m`, `h` or `d`: "30s".
---@alias moonpost.Duration string

---@class moonpost
---@field state table Outlives reloads; each process has its own.
local moonpost = {
  send = sending.send,
  cancel = sending.cancel,
  request = require "moonpost.api.request",
  transaction = sending.transaction,
  ROLLED_BACK = outgoing.ROLLED_BACK,
  spawn = tasks.spawn,
  sleep = tasks.sleep,
  timer = tasks.timer,
  amqp = require "moonpost.api.amqp",
  secret = require "moonpost.api.secret",
  crypto = require "moonpost.api.crypto",
  html = require "moonpost.api.html",
  http = require "moonpost.api.http",
  json = require "moonpost.api.json",
  log = require "moonpost.api.log",
  mail = require "moonpost.api.mail",
  redis = require "moonpost.api.redis",
  sql = require "moonpost.api.sql",
}

---Unix seconds, with a fraction. In the test kit it follows the virtual clock.
---@return number
function moonpost.time()
  return guard.scope().worker.host.time()
end

---Seconds on a clock that never steps, for measuring spans.
---@return number
function moonpost.clock()
  return guard.scope().worker.loop.now()
end

---@return string uuid
function moonpost.uuid()
  return guard.scope().worker:uuid()
end

setmetatable(moonpost, {
  __index = function(_, key)
    return key == "state" and guard.scope().worker.state or nil
  end,
})

return moonpost
