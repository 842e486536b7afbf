-- Keeps consuming one queue through reconnects, cancels by the broker and channel errors.

local Condition = require "moonpost.async.condition"
local Window = require "moonpost.clients.amqp.window"

local ACCESS_REFUSED = 403
local QUIET_SECONDS, LONGEST_QUIET_WAIT, CANCEL_SECONDS, STAND_BY_SECONDS = 0.05, 0.5, 3, 1

---What a subscription needs of its process.
---@class moonpost.SubscriptionNeeds
---@field loop moonpost.Loop
---@field log moonpost.Log
---@field amqp moonpost.Amqp
---@field ids moonpost.Ids
---@field limits fun(): moonpost.Limits
---@field prepare fun(subscription: moonpost.Subscription, failures: integer) Waits until the queue should exist.

---@class moonpost.SubscriptionOptions
---@field queue string
---@field prefetch integer
---@field fixed? boolean Keep to that prefetch, whatever the pace of the work and the size of the bodies.
---@field wanted? boolean False starts it suspended.
---@field may_read? fun(lost: boolean): boolean, moonpost.Error? Asked before each start, and again while it says no. `lost`: the last channel was closed while deliveries could be in hand.
---@field on_deliver fun(deliveries: moonpost.Delivery[]) Must not wait. It may still be called after `want(false)`.

---@alias moonpost.Subscribe fun(options: moonpost.SubscriptionOptions): moonpost.Subscription

---@class moonpost.Subscription
---@field queue string
---@field consuming boolean
---@field wanted boolean
---@field received integer Deliveries so far, on any channel.
---@field prefetch integer The one in force.
---@field window moonpost.Window
---@field changed moonpost.Condition
---@field package needs moonpost.SubscriptionNeeds
---@field package obstacle? moonpost.Error Why the broker would not let us consume.
---@field package on_deliver fun(deliveries: moonpost.Delivery[])
---@field package channel? moonpost.Channel
---@field package tag? string
---@field package may_read? fun(lost: boolean): boolean, moonpost.Error?
---@field package lost? boolean
---@field package visitor? fun()
---@field standing_by? boolean It waits to become its queue's only reader.
---@field package first integer The first delivery tag under this consumer tag.
---@field package arrived_at number
---@field package settled integer The channel's count when this period began.
---@field package reviewer? moonpost.Timer
---@field package resizing? boolean
---@field package wanted_until number
---@field package renewing? integer How many it had received when `renew` was called.
---@field package closed? boolean
local Subscription = {}
Subscription.__index = Subscription

---@return boolean
function Subscription:taking()
  return self.consuming and self.wanted and not self.resizing
end

---@return moonpost.Channel? channel The one on which it takes deliveries now.
function Subscription:reading()
  return self:taking() and self.channel or nil
end

---@return integer count Of deliveries that are not yet settled.
function Subscription:in_hand()
  local channel = self.channel
  return channel and not channel.closed and channel.highest - channel.settled or 0
end

---@package
---@return boolean
function Subscription:crowded()
  return 4 * self:in_hand() >= self.prefetch
end

---The broker no longer counts us as a consumer of the queue.
function Subscription:cancelled()
  if self.channel and not self.channel.closed then
    self.needs.log:warn("the broker cancelled our consumer; subscribing again", { queue = self.queue })
    -- The deliveries of a queue that was deleted are void, so the channel goes too.
    self.channel:close()
  end
end

---@package
---@return boolean full The broker can send nothing more until we ack.
function Subscription:full()
  return self.channel:unacked_from(self.first) >= self.prefetch
end

---@package
function Subscription:resize()
  self.resizing = true
  self.changed:notify_all()
end

---Subscribes again on a new channel, which makes the broker take back what it only believes to have delivered.
function Subscription:renew()
  self.renewing = self.received
  self:resize()
end

---Runs once a period from when deliveries pile up, and until the prefetch has come back to rest.
---@package
function Subscription:review()
  local window, settled = self.window, self.channel and self.channel.settled or 0
  window:end_period(math.max(0, settled - self.settled))
  self.reviewer = nil
  if self.consuming and window:outgrows(self.prefetch) then
    self:resize()
  end
  if window:is_trickle(self.prefetch) and not self:crowded() then
    window.pace = 0
  elseif window.pace > 0 then
    self:review_soon()
  end
end

---@package
function Subscription:review_soon()
  if not self.reviewer then
    -- The period begins now. What was settled during a rest before it says nothing of the pace.
    self.settled = self.channel and self.channel.settled or 0
    self.reviewer = self.needs.loop:poll(Window.PERIOD_SECONDS, self.review, self)
  end
end

---Keeps a delivery that is settled without any work from counting towards the pace.
function Subscription:discount()
  self.settled = self.settled + 1
end

---@param change integer More or fewer deliveries wait for something else than their turn.
function Subscription:count_waiting(change)
  self.window.waiting = self.window.waiting + change
  self:review_soon()
end

---@package
---@param deliveries moonpost.Delivery[]
---@param largest integer
function Subscription:arrived(deliveries, largest)
  self.arrived_at, self.received = self.needs.loop.now(), self.received + #deliveries
  -- A trickle of like bodies needs no other prefetch, and a timer for each of its messages would cost more than they do.
  local news, crowded = self.window:saw(largest), self:crowded()
  local outgrown = (news or crowded) and self.window:outgrows(self.prefetch)
  if outgrown or crowded then
    self:review_soon()
  end
  if (self.resizing or not self.wanted or outgrown) and self:full() then
    self:resize()
  end
  self.on_deliver(deliveries)
end

---@package
---@return moonpost.Channel?
---@return moonpost.Error?
function Subscription:open()
  if self.channel and not self.channel.closed then
    return self.channel
  end
  local channel, err = self.needs.amqp:channel(0)
  if not channel then
    return nil, err
  end
  function channel.on_deliver(deliveries, largest)
    self:arrived(deliveries, largest)
  end
  function channel.on_close(reason)
    if self.consuming and reason.code == "refused" then
      self.needs.log:warn(
        "the broker closed our channel; subscribing again: " .. reason.message,
        { queue = self.queue }
      )
    end
    self.lost, self.consuming = self.consuming or channel.highest > channel.settled, false
    self.changed:notify_all()
  end
  function channel.on_cancel()
    self:cancelled()
  end
  self.channel, self.settled = channel, 0
  return channel
end

---@package
---@return moonpost.Error?
function Subscription:subscribe()
  local channel, err = self:open()
  if channel then
    self.prefetch, self.first, self.resizing = self.window:size(), channel.highest + 1, false
    channel:post("basic.qos", { prefetch_count = self.prefetch })
    -- A quorum queue still knows a cancelled tag while it has unacked deliveries, so none is used twice.
    self.tag = "moonpost-" .. self.needs.ids:uuid():sub(-12)
    local answer
    answer, err = channel:call("basic.consume", { queue = self.queue, consumer_tag = self.tag })
    self.consuming = answer ~= nil and not channel.closed
    self.lost = self.lost and not self.consuming
  end
  return err
end

---A quorum queue takes back a delivery that crosses the cancel, and counts that against its delivery limit. So acks are
---held back until nothing can be on its way: the prefetch is full, or nothing has come for a while.
---@package
function Subscription:cancel()
  local channel, now = assert(self.channel), self.needs.loop.now
  local deadline = now() + LONGEST_QUIET_WAIT
  channel:hold_acks(true)
  while not (channel.closed or self:full()) and now() < math.min(deadline, self.arrived_at + QUIET_SECONDS) do
    self.changed:wait(QUIET_SECONDS)
  end
  channel:call("basic.cancel", { consumer_tag = self.tag })
  channel:hold_acks(false)
  self.consuming = false
  if self.renewing == self.received and self:in_hand() == 0 then
    channel:close()
  end
end

---Has `fn` use the queue while this subscription is suspended, and only if it may read. Does not wait.
---@param fn fun() It may leave a delivery on a channel that it has closed.
function Subscription:visit(fn)
  self.visitor = not self.wanted and fn or nil
  self.changed:notify_all()
end

---@package
function Subscription:let_visit()
  local visitor = assert(self.visitor)
  self.visitor = nil
  if not self.may_read or self.may_read(self.lost == true) then
    visitor()
    self.lost = true
  end
end

---@package
function Subscription:maintain()
  local needs, failures = self.needs, 0
  while not self.closed and needs.amqp:connected() do
    if self.closed then
      break
    elseif self.wanted and not self.consuming then
      needs.prepare(self, failures)
      local allowed, ban = true, nil
      if self.may_read then
        allowed, ban = self.may_read(self.lost == true)
      end
      self.standing_by = not (allowed or ban)
      local err = ban or allowed and self:subscribe() or nil
      failures, self.renewing = err and failures + 1 or 0, nil
      -- A queue that is gone is declared again, and one without a leader gets one; only a ban is lasting.
      self.obstacle = err and err.reply_code == ACCESS_REFUSED and err or nil
      if err and err.code == "refused" and failures == 2 then
        needs.log:error("cannot consume: " .. err.message, { queue = self.queue })
      end
      self.changed:notify_all()
      if err then
        needs.amqp.link:back_off(failures)
      elseif self.standing_by then
        self.changed:wait(STAND_BY_SECONDS, true)
      end
    elseif self.consuming and (self.resizing or not self.wanted) then
      self:cancel()
      self.changed:notify_all()
    elseif self.visitor and not self.consuming then
      self:let_visit()
    else
      self.changed:wait()
    end
  end
  if self.channel then
    self.channel:close()
  end
end

---@param needs moonpost.SubscriptionNeeds
---@param options moonpost.SubscriptionOptions
---@return moonpost.Subscription
function Subscription.new(needs, options)
  local self = setmetatable({
    needs = needs,
    queue = options.queue,
    on_deliver = options.on_deliver,
    may_read = options.may_read,
    window = Window.new(needs.limits().body),
    wanted = options.wanted ~= false,
    consuming = false,
    received = 0,
    prefetch = 0,
    first = 1,
    settled = 0,
    arrived_at = -math.huge,
    wanted_until = -math.huge,
    changed = Condition.new(),
  }, Subscription)
  self:set_prefetch(options.prefetch, options.fixed)
  needs.loop:spawn(self.maintain, self)
  return self
end

---@param prefetch integer
---@param fixed? boolean
function Subscription:set_prefetch(prefetch, fixed)
  local window, changed = self.window, self.window.least ~= prefetch
  -- A quarter, so that one queue of large bodies leaves room for the others.
  window.least, window.fixed, window.bytes = prefetch, fixed == true, self.needs.limits().held // 4
  if self.prefetch > 0 and (changed or window:outgrows(self.prefetch)) and window:size() ~= self.prefetch then
    self:resize()
  end
end

---Starts or stops taking deliveries. Those in hand can still be acked.
---@param wanted boolean
function Subscription:want(wanted)
  self.wanted, self.wanted_until = wanted, self.wanted and self.needs.loop.now() or self.wanted_until
  self.changed:notify_all()
end

---@return boolean cancelling We want nothing more, but deliveries may still come. A silent broker is not waited for.
function Subscription:cancelling()
  return self.consuming and not self.wanted and self.needs.loop.now() < self.wanted_until + CANCEL_SECONDS
end

---Waits until the broker has heard that we want nothing more, or we want deliveries again.
function Subscription:await_cancel()
  while self:cancelling() do
    self.changed:wait(CANCEL_SECONDS)
  end
end

---@return boolean
---@return moonpost.Error? obstacle
function Subscription:ready()
  local resubscribing = self.renewing ~= nil or (self.resizing and self.channel and not self.channel.closed)
  return self.consuming or resubscribing or self.standing_by or not self.wanted, self.wanted and self.obstacle or nil
end

---The broker takes back whatever is not yet acked.
function Subscription:close()
  self.closed = true
  if self.channel then
    self.channel:close()
  end
  self:want(false)
end

return Subscription
