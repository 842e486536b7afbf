-- The API for repairing one failure: its body as text, a replay with a corrected body, its undos, and a spec that meets it.

local content = require "moonpost.message.body"
local errors = require "moonpost.errors"
local failed_store = require "moonpost.operations.failures"
local reply = require "moonpost.admin.reply"
local spec_writer = require "moonpost.operations.spec_writer"
local text = require "moonpost.text"

local PLAIN = "text/plain; charset=utf-8"

local repair = {}

---@param worker moonpost.Worker
---@param ref string
---@return moonpost.FailureRecord
local function record_of(worker, ref)
  return worker.failures:get(ref, worker:deadline())
    or errors.raise("missing", "there is no failure record %s; it may have been discarded", text.quote(ref))
end

---What a replay would send, whole, inflated and in UTF-8.
---@type moonpost.Answer
function repair.text(admin, _, ref)
  local worker = admin.worker
  local notice = worker.failures:next_message(record_of(worker, ref), worker:deadline())
  if not notice or notice.hollow then
    return errors.raise("missing", "this failure record holds no message")
  end
  -- A wrong label may be the very thing that the message failed on.
  local written = content.unpack(notice.body, notice.properties, worker.app.limits) or notice.body
  if not utf8.len(written) then
    errors.raise("invalid", "its body is not text (download it, and use `moonpost failed replay ID --body FILE`)")
  end
  return reply.bytes(200, PLAIN, written)
end

---@param worker moonpost.Worker
---@param request moonpost.Request
---@param ref string
---@return moonpost.FailureRecord record As the caller saw it.
---@return "happened"|"rerun"? step
local function order_of(worker, request, ref)
  local given = request:parameters { version = "text", step = "text" }
  if given.step and given.step ~= "happened" and given.step ~= "rerun" then
    errors.raise("invalid", "step: give happened or rerun")
  end
  local record = record_of(worker, ref)
  if given.version and given.version ~= record.version then
    errors.raise("conflict", "it has changed meanwhile")
  end
  return record, given.step
end

---@type moonpost.Answer
function repair.replay(admin, request, ref)
  local record, step = order_of(admin.worker, request, ref)
  errors.check(failed_store.replay(admin.worker, record, step, false, request.body))
  return reply.json({ ref = ref, status = "replaying" }, 202)
end

---@type moonpost.Answer
function repair.undo(admin, request, ref)
  errors.check(failed_store.undo(admin.worker, order_of(admin.worker, request, ref)))
  return reply.json({ ref = ref, status = "replaying" }, 202)
end

---@type moonpost.Answer
function repair.spec(admin, _, ref)
  return reply.bytes(200, PLAIN, spec_writer.write(admin.worker, { record_of(admin.worker, ref) }))
end

return repair
