-- A run in words, a line for each event. It is kept only when a seed is run again to be shown.

local History = require "moonpost.simulation.history"
local Parcel = require "moonpost.message.parcel"
local identity = require "moonpost.message.identity"
local json = require("moonpost.native").json
local text = require "moonpost.text"

local SETTLED = { ["basic.ack"] = "acks", ["basic.nack"] = "gives back" }

---@class moonpost.simulation.Trace
---@field lines? string[] Absent if it is not kept.
---@field private world moonpost.testing.World
---@field private ids table<string, string> By digest.
---@field private held table<moonpost.testing.Link, table<integer, table<integer, string>>> By channel and tag.
local Trace = {}
Trace.__index = Trace

---@param world moonpost.testing.World
---@param keep boolean
---@return moonpost.simulation.Trace
function Trace.new(world, keep)
  return setmetatable({ world = world, lines = keep and {} or nil, ids = {}, held = {} }, Trace)
end

---@param who string
---@param format string
---@param ... any
function Trace:add(who, format, ...)
  if self.lines then
    self.lines[#self.lines + 1] = ("%9.3f  %-9s %s"):format(self.world.now, who, text.line(format:format(...)))
  end
end

---@private
---@param who string
---@param line string As JSON.
function Trace:log(who, line)
  local entry, fields = self.lines and json.decode(line), {}
  if entry then
    for _, name in ipairs { "id", "consumer", "route", "link" } do
      fields[#fields + 1] = entry[name] and (" %s=%s"):format(name, entry[name])
    end
    self:add(who, "logs: %s%s", entry.message, table.concat(fields))
  end
end

---Takes over a machine's log, and tells of its outside effects.
---@param machine moonpost.testing.Machine
function Trace:follow(machine)
  local host = machine.host ---@type any
  local who = machine.name
  local request, mail = host.http.start, host.mail.start
  function host.log(line)
    self:log(who, line)
  end
  function host.http.start(id, call)
    self:add(who, "calls %s %s %s", call.method, call.url, text.clip(call.body or "", 100))
    return request(id, call)
  end
  function host.mail.start(id, call)
    self:add(who, "mails %s", table.concat(call.recipients, ", "))
    return mail(id, call)
  end
end

---@private
---@param message moonpost.testing.Message
---@return string
function Trace:describe(message)
  local id = History.id_of(message)
  if id then
    self.ids[identity.of(message.routing_key, id)] = id
    return id
  end
  local note = message.properties == Parcel.PROPERTIES or message.properties:find("x-moonpost", 1, true)
  local fields = note and Parcel.read(message.body)
  if not fields then
    return text.clip(message.body, 200)
  end
  return fields.stage and ("the failure of %s"):format(fields.id) or ("check %s of %s"):format(fields.number, fields.id)
end

---@private
---@param link moonpost.testing.Link
---@param item table
function Trace:amqp(link, item)
  local who, kind, channel = link.machine.name, item[1], item[2]
  self.held[link] = self.held[link] or {}
  if kind == "deliver" then
    local held = self.held[link][channel] or {}
    self.held[link][channel], held[item[3]] =
      held, self:describe { exchange = item[5], routing_key = item[6], properties = item[7], body = item[8] }
    self:add("rabbitmq", "%s %s to %s", item[4] and "redelivers" or "delivers", held[item[3]], who)
  elseif kind == "basic.publish" then
    self:add(who, "publishes %s to %s", self:describe(item[3]), item[3].routing_key)
  elseif SETTLED[kind] then
    local held, last = self.held[link][channel] or {}, item[3].delivery_tag
    for _, tag in ipairs(text.keys(held)) do
      if tag == last or (item[3].multiple and tag < last) then
        self:add(who, "%s %s", SETTLED[kind], held[tag])
        held[tag] = nil
      end
    end
  end
end

---Tells of an item that enters a link, if it is about a message.
---@param link moonpost.testing.Link
---@param item table
---@param script? string The ledger's script that it calls.
function Trace:item(link, item, script)
  if link.protocol == "amqp" then
    return self:amqp(link, item)
  end
  local ids = {}
  for index = 5, script and #item or 0 do
    ids[#ids + 1] = #item[index] < 300 and self.ids[item[index]:sub(-14)] or nil
  end
  if ids[1] then
    self:add(link.machine.name, "asks redis: %s %s", script, table.concat(ids, " "))
  end
end

---@param lines string[]
---@param id string
---@return string[] lines The faults, and the lines that name this message.
function Trace.about(lines, id)
  local pattern, kept = "%f[%w_-]" .. id:gsub("%p", "%%%0") .. "%f[^%w_-]", {}
  for _, line in ipairs(lines) do
    kept[#kept + 1] = (line:find(pattern, 21) or line:find "^ *[%d.]+  FAULT") and line or nil
  end
  return kept
end

return Trace
