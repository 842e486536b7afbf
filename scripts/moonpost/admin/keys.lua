-- The API for keys: list the lines and the deferred messages, and let a held key go on.

local Request = require "moonpost.admin.request"
local errors = require "moonpost.errors"
local operations = require "moonpost.operations.keys"
local reply = require "moonpost.admin.reply"
local text = require "moonpost.text"

local keys = {}

---@type moonpost.Answer
function keys.list(admin, request)
  local given = request:parameters { consumer = "text", limit = "number" }
  return reply.json(operations.list(admin.worker, Request.rows(given.limit), given.consumer))
end

---@type moonpost.Answer
function keys.release(admin, request)
  local given = request:parameters { consumer = "text", key = "text", holder = "text" }
  if not (given.consumer and given.key) then
    errors.raise("invalid", "say which key: /api/keys/release?consumer=CONSUMER&key=KEY")
  end
  operations.release(admin.worker, given.consumer, given.key, given.holder and text.unhex(given.holder))
  return reply.json { consumer = text.utf8(given.consumer), released = { text.utf8(given.key) } }
end

return keys
