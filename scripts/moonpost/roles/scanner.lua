-- The retry scanner: publishes what waits in the outbox or in a message table, and frees what has had its time.
--
-- The outbox holds delayed sends, retries that wait in the ledger, publishes that the broker refused, what an outage
-- held back, and what a producer left when it died. A scanner claims the records that are due by pushing their due time
-- on, so any number of scanners may run, and one that dies loses nothing. Tables are read by scanner/tables/,
-- and scanner/overdue.lua notices retries and replays that the broker has dropped.

local Envelope = require "moonpost.message.envelope"
local Poller = require "moonpost.async.poller"
local hex = require("moonpost.native").hex

local BATCH = 500

---@class moonpost.ScannerNeeds
---@field loop moonpost.Loop
---@field events moonpost.Events
---@field partitions integer
---@field outbox moonpost.Outbox
---@field publisher moonpost.Publisher
---@field scan_lines fun() Has the producer publish the sends with a key that other processes have left.
---@field publish fun(envelopes: moonpost.Envelope[], home: moonpost.Home) The producer's.
---@field fail fun(envelope: moonpost.Envelope, stage: string, reason: string) The producer's.

---@class moonpost.Scanner: moonpost.Part, moonpost.ScannerNeeds
---@field package app moonpost.AppSpec
---@field package scans moonpost.Poller
---@field package sweeps moonpost.Poller
---@field package stopped? boolean
local Scanner = {}
Scanner.__index = Scanner

---@package
---@param partition integer
---@param claimed string[] Token, record, token, record...
function Scanner:publish_records(partition, claimed)
  local outbox, envelopes = self.outbox, {}
  for at = 1, #claimed, 2 do
    local token, record = claimed[at], claimed[at + 1]
    if not outbox:is_taken(token) then
      local envelope, defect = Envelope.read(record)
      envelope = envelope or { id = hex(token), exchange = "", routing_key = "", properties = "", body = record }
      envelope.token, envelope.partition = token, partition
      if defect then
        outbox:take { envelope }
        self.loop:spawn(function()
          self.fail(envelope, "publish", defect)
          outbox:drop(envelope)
        end)
      else
        envelopes[#envelopes + 1] = envelope
      end
    end
  end
  self.publish(envelopes, outbox)
end

---@package
---@return number? next_due
function Scanner:scan()
  local soonest
  self.scan_lines()
  for partition = 0, self.partitions - 1 do
    -- It claims nothing that it cannot publish at once, since a claim holds the record back from other scanners.
    if self.stopped or not self.publisher:await_room() then
      return nil
    end
    local claimed, next_due = self.outbox:claim(partition, BATCH)
    self:publish_records(partition, claimed)
    soonest = next_due and math.min(next_due, soonest or next_due) or soonest
  end
  return soonest
end

---@package
---@return number? next_due
function Scanner:sweep()
  local more = false
  for partition = 0, self.partitions - 1 do
    more = self.outbox:sweep(partition, self.app.keep_recovered) or more
  end
  return more and 0 or nil
end

---Scans as soon as the broker is back from an outage.
---@package
function Scanner:follow_broker()
  local publisher = self.publisher
  while not self.stopped do
    local was_usable = publisher:usable()
    publisher.changed:wait()
    if publisher:usable() and not was_usable then
      self.scans:expect(0)
    end
  end
end

---@param needs moonpost.ScannerNeeds Becomes the scanner.
---@return moonpost.Scanner
function Scanner.start(needs)
  local self = setmetatable(needs, Scanner) --[[@as moonpost.Scanner]]
  self.scans = Poller.start(self.loop, function()
    return self:scan()
  end)
  self.sweeps = Poller.start(self.loop, function()
    return self:sweep()
  end)
  self.events:subscribe("scanner", {
    due = function(seconds)
      self.scans:expect(seconds)
    end,
  })
  self.loop:spawn(self.follow_broker, self)
  return self
end

---@param app moonpost.AppSpec
function Scanner:apply(app)
  self.app = app
end

function Scanner:stop()
  self.stopped = true
  self.scans:stop()
  self.sweeps:stop()
end

---@return boolean
function Scanner:idle()
  return not self.scans.looking
end

return Scanner
