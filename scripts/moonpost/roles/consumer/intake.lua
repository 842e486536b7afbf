-- The deliveries that one consumer has in hand: takes them from its queue, and keeps those that have not started.
--
-- A delivery is never requeued to slow the flow, since a broker's policy may drop what comes back too often. It waits
-- here, where a full prefetch holds the broker back; what cannot stay is handed back as a copy.

local Queue = require "moonpost.async.queue"
local SoleReader = require "moonpost.roles.consumer.sole_reader"
local text = require "moonpost.text"

-- Well within the 30 minutes after which RabbitMQ closes the channel of an unacked delivery.
local HOLD_SECONDS, TIDY_SECONDS = 600, 1

---@class moonpost.IntakeHooks
---@field arrive fun(deliveries: moonpost.Delivery[])
---@field come_back fun(delivery: moonpost.Delivery) Its time aside is over.
---@field hand_back fun(delivery: moonpost.Delivery, leased: boolean?)

---@class moonpost.Intake
---@field line moonpost.Queue Deliveries that wait for their admission.
---@field ready moonpost.Queue Deliveries that are leased, and wait for a slot.
---@field held integer All deliveries from their arrival to their ack.
---@field taking boolean It is neither paused nor stopped.
---@field paused boolean
---@field full? boolean Its keys' lines are.
---@field subscription moonpost.Subscription
---@field package needs moonpost.ConsumerNeeds
---@field package hooks moonpost.IntakeHooks
---@field package reader? moonpost.SoleReader
---@field package spec moonpost.ConsumerSpec
---@field package share moonpost.Share
---@field package aside table<integer, moonpost.Timer> Those of the deliveries that are set aside, by age.
---@field package twins table<string, moonpost.Delivery> One of these deliveries for each digest.
---@field package serial integer
---@field package tidier? moonpost.Timer
---@field stopped? boolean
local Intake = {}
Intake.__index = Intake

---@param needs moonpost.ConsumerNeeds
---@param spec moonpost.ConsumerSpec
---@param share moonpost.Share
---@param paused boolean
---@param hooks moonpost.IntakeHooks
---@return moonpost.Intake
function Intake.new(needs, spec, share, paused, hooks)
  local self = setmetatable({ needs = needs, spec = spec, share = share, hooks = hooks }, Intake)
  self.line, self.ready, self.aside, self.twins = Queue.new(), Queue.new(), {}, {}
  self.held, self.serial, self.paused, self.taking = 0, 0, paused, not paused
  self.reader = spec.sole_reader and SoleReader.new(needs, spec.queue) or nil
  self.subscription = needs.subscribe {
    queue = spec.queue,
    prefetch = spec.prefetch,
    fixed = spec.fixed_prefetch,
    wanted = not paused,
    may_read = self.reader and function(lost)
      -- The broker returns the deliveries of two subscriptions in no order, so the last one's are parked first.
      if self.subscription:in_hand() > 0 then
        return false
      end
      return self.reader:may_read(lost)
    end,
    on_deliver = function(deliveries)
      self:count_in(#deliveries)
      hooks.arrive(deliveries)
    end,
  }
  return self
end

---@param count integer Deliveries that have come into hand.
function Intake:count_in(count)
  self.held = self.held + count
  self.share.busy = self.held > 0
  self.tidier = self.tidier or self.needs.loop:poll(TIDY_SECONDS, self.tidy_again, self)
end

---Counts a delivery as no longer in hand.
function Intake:finish()
  local held = self.held - 1
  self.held = held
  if held == 0 then
    self.share.busy = false
  end
end

---@return integer count How many deliveries may be admitted at once, beyond the slots: about a tenth of a second's work.
function Intake:lead()
  local subscription = self.subscription
  return self.spec.in_order and 0 or math.min(math.floor(subscription.window.pace), subscription.prefetch // 2)
end

---Takes deliveries from the head of the line.
---@param slots integer How many would start at once.
---@param lead? integer How many are wanted in all. Those that have to wait for a slot must be new to the ledger: it
---would count the lapse of any other's lease against the message.
---@return moonpost.Delivery[]
function Intake:take(slots, lead)
  local line, taken, count, most = self.line, {}, 0, math.max(slots, lead or 0)
  while count < most and line.size > 0 do
    local delivery = line:pop()
    if count >= slots and (delivery.redelivered or delivery.copied or delivery.waits) then
      line:push_front(delivery)
      break
    elseif delivery.channel.closed and not delivery.pin then
      self:finish() -- The broker has it back.
    else
      count = count + 1
      taken[count] = delivery
    end
  end
  return taken
end

---@package
---@param delivery moonpost.Delivery
---@return boolean
function Intake:may_keep(delivery)
  return self.taking and self.needs.loop.now() - delivery.since < HOLD_SECONDS
end

---@param delivery moonpost.Delivery
---@param seconds number
function Intake:set_aside(delivery, seconds)
  local serial, digest = self.serial + 1, delivery.digest
  if not self.taking then
    return self.hooks.hand_back(delivery)
  end
  self.serial, self.twins[digest] = serial, self.twins[digest] or delivery
  self.subscription:count_waiting(1)
  self.aside[serial] = self.needs.loop:after(seconds, function()
    self.aside[serial] = nil
    self.twins[digest] = self.twins[digest] ~= delivery and self.twins[digest] or nil
    self.subscription:count_waiting(-1)
    if delivery.channel.closed and not delivery.pin then
      self:finish()
    elseif self:may_keep(delivery) then
      self.hooks.come_back(delivery)
    else
      self.hooks.hand_back(delivery)
    end
  end)
end

---Whether waiting deliveries crowd the prefetch, and a copy among them can stand for this one. On one channel the
---broker would take both back together.
---@param delivery moonpost.Delivery
---@return boolean
function Intake:has_twin(delivery)
  local crowded = self.subscription.window.waiting >= math.max(2, self.spec.prefetch // 4)
  local twin = crowded and delivery.waits and self.twins[delivery.digest] or nil
  return twin ~= nil and twin.channel == delivery.channel and twin.round == delivery.round and not twin.pin
end

---Waits while the broker blocks publishers, since an attempt that needs them would only fail again.
---@param delivery moonpost.Delivery
function Intake:outlast_block(delivery)
  local link = self.needs.publisher.link
  while link.trouble and self.taking and not delivery.channel.closed do
    link.changed:wait(1, true)
  end
end

---Forgets what the broker has back. Hands back what may not stay, and what quick handlers had fetched before they
---became slow.
function Intake:tidy()
  local line, ready = self.line, self.ready
  while line.size > 0 and line:peek().channel.closed and not line:peek().pin do
    line:pop()
    self:finish()
  end
  local most = math.max(2 * self.subscription.prefetch, self.spec.slots)
  for _, queue in ipairs { ready, line } do
    while queue.size > 0 and (line.size + ready.size > most or not self:may_keep(queue:peek())) do
      self.hooks.hand_back(queue:pop(), queue == ready)
    end
  end
end

---@package
function Intake:tidy_again()
  self.tidier = self.held > 0 and self.needs.loop:poll(TIDY_SECONDS, self.tidy_again, self) or nil
  self:tidy()
end

---@package
function Intake:review()
  self.taking = not (self.paused or self.stopped)
  self.subscription:want(self.taking and not self.full)
  self:tidy()
  for _, serial in ipairs(self.taking and {} or text.keys(self.aside)) do
    local timer = self.aside[serial]
    timer:cancel()
    timer.callback()
  end
end

---@param spec moonpost.ConsumerSpec
function Intake:apply(spec)
  self.spec = spec
  self.subscription:set_prefetch(spec.prefetch, spec.fixed_prefetch)
end

---@param paused boolean
---@return boolean changed
function Intake:pause(paused)
  local changed = self.paused ~= paused
  self.paused = paused
  if changed then
    self:review()
  end
  return changed
end

---@param full boolean?
---@return boolean changed
function Intake:set_full(full)
  local changed = not full ~= not self.full
  self.full = full or nil
  if changed then
    self:review()
  end
  return changed
end

function Intake:stop()
  self.stopped = true
  self:review()
end

---@return boolean idle Nothing is in hand; and after a stop, nothing more can come.
function Intake:idle()
  return self.held == 0 and not self.subscription:cancelling()
end

---Once it is stopped and idle. May wait.
function Intake:close()
  self.subscription:close()
  if self.reader then
    self.reader:close()
  end
end

return Intake
