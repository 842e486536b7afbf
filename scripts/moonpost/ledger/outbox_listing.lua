-- Reads the outbox for an operator: the delayed sends, and the records of one id.

local Envelope = require "moonpost.message.envelope"
local errors = require "moonpost.errors"
local native = require "moonpost.native"
local text = require "moonpost.text"

local LIST_BYTES, SEARCH_STRETCH = 512 * 1024, 500

local listing = {}

---A place in the order of due times, as a text that sorts the same way.
---@param due string
---@param token string
---@return string
local function place(due, token)
  return ("%015d-%s"):format(tonumber(due), native.hex(token))
end

---One page of the delayed sends, soonest first. It reads a bounded stretch, so a page may be short and not the last.
---@param ledger moonpost.Ledger
---@param cursor string? From the page before.
---@param most integer
---@param deadline number
---@param wanted? fun(envelope: moonpost.Envelope): boolean
---@return moonpost.Envelope[] sends With their `due_at`.
---@return string? cursor
function listing.delayed(ledger, cursor, most, deadline, wanted)
  local due, digits = (cursor or place("0", "")):match("^(" .. ("%d"):rep(15) .. ")%-(%x*)$")
  if not due then
    errors.raise("invalid", "the cursor is not one that a page of delayed sends gave")
  end
  local records, reached, stretch = {}, nil, wanted and SEARCH_STRETCH or most
  for partition = 0, ledger.partitions - 1 do
    local command = ledger:command("outbox_delayed", partition, due, text.unhex(digits), stretch, LIST_BYTES)
    local reply = errors.check(ledger:send(command, deadline))
    for at = 3, #reply, 3 do
      records[place(reply[at], reply[at + 1])] = reply[at + 2]
    end
    local stop = reply[1] ~= "" and place(reply[1], reply[2])
    reached = stop and stop < (reached or "~") and stop or reached
  end
  local sends = {}
  for _, key in ipairs(text.keys(records)) do
    local envelope = key <= (reached or key) and Envelope.read(records[key])
    if envelope and (not wanted or wanted(envelope)) then
      envelope.due_at, sends[#sends + 1] = tonumber(key:sub(1, 15)) / 1000, envelope
    end
    reached = #sends == most and key < (reached or "~") and key or reached
  end
  return sends, reached
end

---@class moonpost.WaitingRecord
---@field envelope moonpost.Envelope Without its body.
---@field due_at number Unix seconds.
---@field delayed boolean

---Looks through the outbox, which has no index of ids, a stretch at a time.
---@param ledger moonpost.Ledger
---@param id string
---@param seconds number How long to look.
---@param deadline number
---@return moonpost.WaitingRecord[] found
---@return boolean complete
function listing.search(ledger, id, seconds, deadline)
  local found, seen = {}, {}
  local give_up = ledger.loop.now() + seconds
  for partition = 0, ledger.partitions - 1 do
    local cursor = "0"
    repeat
      local reply = errors.check(ledger:send(ledger:command("outbox_search", partition, cursor, id), deadline))
      for at = 2, #reply, 4 do
        local envelope = not seen[reply[at]] and Envelope.read(reply[at + 1])
        if envelope and envelope.id == id then
          found[#found + 1] = { envelope = envelope, due_at = reply[at + 2] / 1000, delayed = reply[at + 3] == 1 }
        end
        seen[reply[at]] = true
      end
      cursor = reply[1]
      if cursor ~= "0" and ledger.loop.now() > give_up then
        return found, false
      end
    until cursor == "0"
  end
  return found, true
end

return listing
