-- An inbox in memory. It answers the statements of message/inbox.lua, which it knows by their names.

local Inbox = require "moonpost.message.inbox"
local text = require "moonpost.text"

---@class moonpost.testing.InboxRow
---@field identity string
---@field app string
---@field consumer string
---@field name string
---@field run integer
---@field record? string
---@field kept_from number
---@field owner? moonpost.testing.SqlSession Until its transaction commits.

---@class moonpost.testing.Inbox
---@field rows table<string, moonpost.testing.InboxRow>
---@field package world moonpost.testing.World
local Table = {}
Table.__index = Table

-- How often a statement that waits for another transaction's row looks again.
local LOOK_SECONDS = 0.05

---@param world moonpost.testing.World
---@return moonpost.testing.Inbox
function Table.new(world)
  return setmetatable({ world = world, rows = {} }, Table)
end

---The rows that values of the form `identity..., app, consumer, name` name.
---@param inbox moonpost.testing.Inbox
---@param values table
---@param first integer
---@param last integer
---@return fun(): string?, moonpost.testing.InboxRow
local function named(inbox, values, first, last)
  return coroutine.wrap(function()
    for index = first, last - 3 do
      local key = values[index] .. " " .. table.concat(values, " ", last - 2, last)
      if inbox.rows[key] then
        coroutine.yield(key, inbox.rows[key])
      end
    end
  end)
end

---@type table<string, fun(inbox: moonpost.testing.Inbox, values: table, session: moonpost.testing.SqlSession): table[]?, integer?>
local STATEMENTS = {}

function STATEMENTS.enter(inbox, values, session)
  local count = 0
  for at = 1, values.n, 5 do
    local key = table.concat(values, " ", at, at + 3)
    if not inbox.rows[key] then
      local row = { identity = values[at], app = values[at + 1], consumer = values[at + 2], name = values[at + 3] }
      row.run, row.kept_from, row.owner = values[at + 4], inbox.world.now, session
      inbox.rows[key], count = row, count + 1
      session:record {
        query = {},
        apply = function()
          row.owner = nil
        end,
        undo = function()
          inbox.rows[key] = nil
        end,
      }
    end
  end
  return nil, count
end

function STATEMENTS.read(inbox, values)
  local found = {}
  for _, row in named(inbox, values, 1, values.n - 1) do
    found[#found + 1] = row.run ~= values[values.n] and { identity = row.identity, record = row.record } or nil
  end
  return found
end

function STATEMENTS.write(inbox, values)
  local count, at = (values.n - 3) // 3, 0
  for _, row in named(inbox, values, 2 * count + 1, values.n) do
    at = at + 2
    row.record = values[at].bytes
  end
end

function STATEMENTS.find()
  return { { found = true } }
end

function STATEMENTS.expired(inbox, values)
  local found = {}
  for _, key in ipairs(text.keys(inbox.rows)) do
    local row = inbox.rows[key]
    local due = not row.owner and row.app == values[1] and row.kept_from < inbox.world.now - values[2]
    found[#found + 1] = due and #found < Inbox.STEP_ROWS and row or nil
  end
  return found
end

function STATEMENTS.delete(inbox, values)
  for key in named(inbox, values, 1, values.n) do
    inbox.rows[key] = nil
  end
end

function STATEMENTS.renew(inbox, values)
  for _, row in named(inbox, values, 1, values.n) do
    row.kept_from = inbox.world.now
  end
end

---@private
---@param values table
---@return boolean held Whether another open transaction has inserted one of these rows.
function Table:held(values)
  for at = 1, values.n, 5 do
    local row = self.rows[table.concat(values, " ", at, at + 3)]
    local owner = row and row.owner
    if owner and owner:locking() then
      return true
    elseif owner then
      owner:close() -- Its worker has died.
    end
  end
  return false
end

---@param session moonpost.testing.SqlSession
---@param purpose string
---@param values table
function Table:receive(session, purpose, values)
  if session.closed then
    return
  elseif purpose == "enter" and self:held(values) then
    self.world:after(LOOK_SECONDS, function()
      self:receive(session, purpose, values)
    end)
  else
    session:answer(STATEMENTS[purpose](self, values, session))
  end
end

return Table
