-- The scanner's part for message tables: one feed for each table that the app names, kept in step with reloads.

local Feed = require "moonpost.roles.scanner.tables.feed"
local text = require "moonpost.text"

---@class moonpost.TableNeeds
---@field loop moonpost.Loop
---@field log moonpost.Log
---@field origin moonpost.Origin
---@field publisher moonpost.Publisher
---@field sql_url fun(database: string?): string?
---@field publish fun(envelopes: moonpost.Envelope[], home: moonpost.Home) The producer's.
---@field take_turn fun(name: string, seconds: number): fun()? Nil while it is another's, or the lines of sends are full.
---@field fail fun(envelope: moonpost.Envelope, stage: string, reason: string) The producer's.

---@class moonpost.TableScanner: moonpost.Part
---@field private needs moonpost.TableNeeds
---@field private feeds moonpost.TableFeed[] With those that were stopped and still settle their last batches.
local TableScanner = {}
TableScanner.__index = TableScanner

---@param needs moonpost.TableNeeds
---@return moonpost.TableScanner
function TableScanner.start(needs)
  return setmetatable({ needs = needs, feeds = {} }, TableScanner)
end

---@param spec moonpost.TableSpec
---@return string
local function place_of(spec)
  return spec.table .. " " .. (spec.database or "")
end

---@param app moonpost.AppSpec
function TableScanner:apply(app)
  local wanted, kept = {}, {}
  for _, name in ipairs(text.keys(app.tables)) do
    wanted[place_of(app.tables[name])] = app.tables[name]
  end
  for _, feed in ipairs(self.feeds) do
    local spec = not feed.stopped and wanted[place_of(feed.spec)]
    if spec then
      feed.app, feed.spec, wanted[place_of(spec)] = app, spec, nil
      feed:wake()
    else
      feed:stop()
    end
    kept[#kept + 1] = not feed.ended and feed or nil
  end
  for _, name in ipairs(text.keys(wanted)) do
    kept[#kept + 1] = Feed.start(self.needs, app, wanted[name])
  end
  self.feeds = kept
end

---@return boolean
---@return moonpost.Error?
function TableScanner:ready()
  for _, feed in ipairs(self.feeds) do
    if not feed.stopped and (feed.link.trouble or not feed.link.tried) then
      return false, feed.refusal
    end
  end
  return true
end

---@return moonpost.Link[]
function TableScanner:links()
  local links = {}
  for _, feed in ipairs(self.feeds) do
    links[#links + 1] = not feed.stopped and feed.link or nil
  end
  return links
end

function TableScanner:stop()
  for _, feed in ipairs(self.feeds) do
    feed:stop()
  end
end

---@return boolean
function TableScanner:idle()
  for _, feed in ipairs(self.feeds) do
    if not feed:idle() then
      return false
    end
  end
  return true
end

return TableScanner
