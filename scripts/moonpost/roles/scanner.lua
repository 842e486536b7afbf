-- The retry scanner: publishes outbox records that are due. These are delayed sends, publishes that the broker
-- refused, what an outage held back, and what a producer left when it died. Any number of scanners may run.

local Poller = require "moonpost.async.poller"
local hex = require("moonpost.native").hex
local wire = require "moonpost.message.wire"

local BATCH = 500

---@class moonpost.Scanner: moonpost.Part
---@field package worker moonpost.Worker
---@field package scans moonpost.Poller
---@field package sweeps moonpost.Poller
local Scanner = {}
Scanner.__index = Scanner

---@package
---@param partition integer
---@param token string
---@param record string
function Scanner:publish(partition, token, record)
  local producer = self.worker.producer
  local envelope, defect = wire.open_record(record)
  if envelope then
    envelope.token, envelope.partition = token, partition
    producer:dispatch(envelope)
  else
    local remains = { id = hex(token), exchange = "", routing_key = "", properties = "", body = record }
    producer:readdress(token, partition, producer:notice(remains, "publish", tostring(defect)), 0)
  end
end

---@package
---@return number? next_due
function Scanner:scan()
  local worker, soonest = self.worker, nil
  local outbox = worker.producer.outbox
  for partition = 0, worker.ledger.partitions - 1 do
    -- It claims nothing that it cannot publish at once, since a claim holds the record back from other scanners.
    if worker.stopping or not worker.publisher:await_room() then
      return nil
    end
    local claimed, next_due = outbox:claim(partition, BATCH)
    for at = 1, #claimed, 2 do
      if not outbox.in_flight[claimed[at]] then
        self:publish(partition, claimed[at], claimed[at + 1])
      end
    end
    soonest = next_due and math.min(next_due, soonest or next_due) or soonest
  end
  return soonest
end

---@package
---@return number? next_due
function Scanner:sweep()
  local worker, more = self.worker, false
  for partition = 0, worker.ledger.partitions - 1 do
    more = worker.producer.outbox:sweep(partition, worker.app.keep_recovered) or more
  end
  return more and 0 or nil
end

---@param worker moonpost.Worker
---@return moonpost.Scanner
function Scanner.start(worker)
  local self = setmetatable({ worker = worker }, Scanner)
  self.scans = Poller.start(worker.loop, function()
    return self:scan()
  end)
  self.sweeps = Poller.start(worker.loop, function()
    return self:sweep()
  end)
  function worker.producer.on_due(seconds)
    self.scans:expect(seconds)
  end
  worker.loop:spawn(function()
    local publisher = worker.publisher
    while not worker.stopping do
      local was_usable = publisher:usable()
      publisher.changed:wait()
      if publisher:usable() and not was_usable then
        self.scans:expect(0)
      end
    end
  end)
  return self
end

function Scanner:stop()
  self.scans:stop()
  self.sweeps:stop()
end

---@return boolean
function Scanner:idle()
  return not self.scans.looking
end

return Scanner
