-- Makes one process at a time the reader of a queue, since two would not see one order.
--
-- The lock is an exclusive queue, which lasts exactly as long as its holder's connection. So a reader that freezes keeps
-- it until the broker has closed that connection, and only the broker knows when its unacked messages are back in the
-- queue. A successor also waits until the queue is seen to have no consumer.

local queues = require "moonpost.message.queues"

local ACCESS_REFUSED = 403

---@class moonpost.SoleReader
---@field private amqp moonpost.Amqp
---@field private depth fun(queue: string): moonpost.Depth?
---@field private queue string
---@field private locked_on? moonpost.AmqpConnection
local SoleReader = {}
SoleReader.__index = SoleReader

---@param needs moonpost.ConsumerNeeds
---@param queue string
---@return moonpost.SoleReader
function SoleReader.new(needs, queue)
  return setmetatable({ amqp = needs.amqp, depth = needs.depth, queue = queue }, SoleReader)
end

---@private
---@return boolean
function SoleReader:is_unread()
  local depth = self.depth(self.queue)
  return depth ~= nil and depth.consumers == 0 and not depth.doubtful
end

---@private
---@param method string
---@param fields table
---@return moonpost.AmqpConnection? connection On which the broker agreed.
---@return moonpost.Error? ban
function SoleReader:ask(method, fields)
  local channel <close> = self.amqp:channel(0)
  fields.queue = queues.reader(self.queue)
  if not channel then
    return nil
  end
  local agreed, err = channel:call(method, fields)
  return agreed and channel.connection or nil, err and err.reply_code == ACCESS_REFUSED and err or nil
end

---@param lost boolean Our last channel was closed with deliveries that the broker may not have taken back yet.
---@return boolean allowed Whether this process may subscribe now.
---@return moonpost.Error? ban The broker's user may not take the lock.
function SoleReader:may_read(lost)
  if self.locked_on and not self.locked_on.closed then
    return not lost or self:is_unread()
  end
  -- The count comes first too, since the broker logs each lock that it refuses.
  local ban
  self.locked_on = nil
  if self:is_unread() then
    self.locked_on, ban = self:ask("queue.declare", { exclusive = true })
  end
  if self.locked_on and not self:is_unread() then
    self:resign()
  end
  return self.locked_on ~= nil, ban
end

---Only once nothing is in hand.
function SoleReader:resign()
  if self.locked_on then
    self.locked_on = nil
    self:ask("queue.delete", {})
  end
end

return SoleReader
