-- The API for delayed sends: list them, and cancel one.

local Request = require "moonpost.admin.request"
local errors = require "moonpost.errors"
local listing = require "moonpost.ledger.outbox_listing"
local native = require "moonpost.native"
local reply = require "moonpost.admin.reply"
local search = require "moonpost.message.search"
local text = require "moonpost.text"

local REDIS_SECONDS, LOOK_SECONDS, PREVIEW_BYTES, SEARCHED_BYTES = 5, 0.2, 200, 4096

local delayed = {}

---@type moonpost.Answer
function delayed.list(admin, request)
  local worker, given = admin.worker, request:parameters { q = "text", cursor = "text", limit = "number" }
  local sends, cursor, rows, began = native.json.array {}, given.cursor, Request.rows(given.limit), worker.loop.now()
  local words = given.q and search.fold(given.q)
  local wanted = words
    and function(envelope)
      return search.holds(
        table.concat({ envelope.id or "", envelope.route or "", envelope.body:sub(1, SEARCHED_BYTES) }, "\n"),
        words
      )
    end
  repeat
    local found
    found, cursor = listing.delayed(worker.ledger, cursor, rows - #sends, worker.loop.now() + REDIS_SECONDS, wanted)
    for _, envelope in ipairs(found) do
      local route, id = envelope.route or "", envelope.id or ""
      sends[#sends + 1] = {
        route = text.utf8(route),
        id = text.utf8(id),
        accepted_at = envelope.at,
        due_at = envelope.due_at,
        size = #envelope.body,
        preview = text.clip(envelope.body, PREVIEW_BYTES),
        cancel = ("api/delayed?route=%s&id=%s"):format(native.url_encode(route), native.url_encode(id)),
      }
    end
  until not cursor or #sends >= rows or worker.loop.now() - began > LOOK_SECONDS
  return reply.json { delayed = sends, cursor = cursor }
end

---The route need not be in the app any more.
---@type moonpost.Answer
function delayed.cancel(admin, request)
  local worker, given = admin.worker, request:parameters { route = "text", id = "text" }
  if not (given.route and given.id and #given.route <= 255) then
    errors.raise("invalid", "say which send: /api/delayed?route=ROUTE&id=ID")
  end
  local count = errors.check(worker.producer.outbox:cancel(given.route, given.id, worker.loop.now() + REDIS_SECONDS))
  if count == 0 then
    errors.raise("missing", "no delayed send %s is waiting; it may have gone out already", text.quote(given.id))
  end
  return reply.json { cancelled = count }
end

return delayed
