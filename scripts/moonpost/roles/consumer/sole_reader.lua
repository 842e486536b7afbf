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
---@field private closed? boolean
---@field private lock? moonpost.Channel On which we consume the lock, so that no policy's `expires` deletes it.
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
---@return moonpost.Error? ban
function SoleReader:take_lock()
  local channel, name = self.amqp:channel(0), queues.reader(self.queue)
  if not channel then
    return nil
  end
  function channel.on_cancel()
    channel:close() -- Someone has deleted it.
  end
  local agreed, err = channel:call("queue.declare", { queue = name, exclusive = true })
  if agreed then
    agreed, err = channel:call("basic.consume", { queue = name })
  end
  if agreed then
    self.lock = channel
  else
    channel:close()
  end
  return err and err.reply_code == ACCESS_REFUSED and err or nil
end

---@param lost boolean Our last channel was closed with deliveries that the broker may not have taken back yet.
---@return boolean allowed Whether this process may subscribe now.
---@return moonpost.Error? ban The broker's user may not take the lock.
function SoleReader:may_read(lost)
  if self.lock and not self.lock.closed then
    return not lost or self:is_unread()
  end
  self.lock = nil
  -- The count comes first too, since the broker logs each lock that it refuses.
  local ban = self:is_unread() and self:take_lock() or nil
  if self.lock and (not self:is_unread() or self.closed) then
    self:resign()
  end
  return self.lock ~= nil, ban
end

---@private
function SoleReader:resign()
  local channel <close> = self.lock
  self.lock = nil
  if channel then
    channel:call("queue.delete", { queue = queues.reader(self.queue) })
  end
end

---Only once nothing is in hand.
function SoleReader:close()
  self.closed = true
  self:resign()
end

return SoleReader
