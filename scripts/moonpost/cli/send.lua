-- `moonpost send`: one message, or one for each line of standard input.

local KeyedSends = require "moonpost.operations.keyed_sends"
local Pool = require "moonpost.async.pool"
local common = require "moonpost.cli.common"
local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local outgoing = require "moonpost.message.outgoing"
local output = require "moonpost.cli.output"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local AT_ONCE, BOM_AND_CR = 500, 4
local AS_JSON = { content_type = "application/json" }

local send = {}

---@param parser any
function send.define(parser)
  common.define(parser)
  parser:argument("route", "A route of the app."):argname "ROUTE"
  parser:argument("data", "The message. Without it, each line of standard input is one."):args("?"):argname "JSON"
  parser:mutex(
    parser:option("--id", "The message's id. Sends with one id are handled once."):argname "ID",
    parser:option("--id-field", "Take each id from this field of the data."):argname "NAME"
  )
  parser:mutex(
    parser:option("--key", "Sends with one key enter a queue in their order."):argname "KEY",
    parser:option("--key-field", "Take each key from this field of the data."):argname "NAME"
  )
  parser:option("--delay", "Deliver after this long, as in 10m."):argname "DURATION"
  parser:option("--header", "Add a header."):count("*"):argname "NAME=VALUE"
end

---Lines of standard input, which end in LF, CRLF or CR. One that passes `limit` is given at once, since it may never
---end, and its rest is dropped.
---@param loop moonpost.Loop
---@param limit integer
---@return fun(): string?
local function lines(loop, limit)
  local waiter, buffer, from, ended, dropping = {}, "", 1, false, false
  local after_cr = false
  local reader = loop.host.system.stdin(loop:watch(function()
    task.wake(waiter)
  end))
  return function()
    local parts, size = {}, 0
    while true do
      local stop = buffer:find("\n", from, true)
      if dropping and stop then
        from, dropping = stop + 1, false
        stop = buffer:find("\n", from, true)
      end
      local part = dropping and "" or buffer:sub(from, stop and stop - 1)
      parts[#parts + 1], size = part ~= "" and part or nil, size + #part
      if stop or ended or size > limit then
        from, dropping = stop and stop + 1 or #buffer + 1, not stop
        return (stop or size > 0) and table.concat(parts) or nil
      end
      local bytes = reader:read()
      if bytes == false then
        task.wait(waiter)
      else
        -- Input that never pauses must not keep the loop from the sends that are under way.
        task.sleep(0)
      end
      buffer, from, ended = bytes --[[@as string?]] or "", 1, bytes == nil
      if buffer ~= "" then
        from, after_cr = after_cr and text.starts(buffer, "\n") and 2 or 1, buffer:sub(-1) == "\r"
        buffer = buffer:find("\r", 1, true) and buffer:gsub("\r\n?", "\n") or buffer
      end
    end
  end
end

---The text is sent as it was given, once it is known to be JSON.
---@param worker moonpost.Worker
---@param args table
---@param written string
---@return moonpost.Envelope
local function envelope_of(worker, args, written)
  local app, options = worker.app, { delay = args.delay, headers = args.headers, properties = AS_JSON }
  local data, reason = json.decode((outgoing.body(app, written)), app.limits.nesting)
  if reason then
    data, reason = json.decode(written, app.limits.nesting, true) -- An integer of any size is JSON too.
  end
  if reason then
    errors.raise("invalid", "not JSON: %s", reason)
  end
  for _, name in ipairs { "id", "key" } do
    local field = args[name .. "_field"]
    options[name] = field and type(data) == "table" and data[field] or args[name]
    if field and options[name] == nil then
      errors.raise("invalid", "the data has no field %s to take the %s from", text.quote(field), name)
    end
  end
  return outgoing.envelope(worker, app, args.route, written, options)
end

---@param written string
---@return string
local function trimmed(written)
  local first = written:find("%S", text.starts(written, "\xEF\xBB\xBF") and 4 or 1) or #written + 1
  local last = #written
  while last >= first and written:find("^%s", last) do
    last = last - 1
  end
  return written:sub(first, last)
end

---Refuses a file whose every line would be wrong, or worse, be sent as a message of its own.
---@param first string Its first line that is not blank.
local function check_format(first)
  if first:find "^\xFF\xFE" or first:find "^\xFE\xFF" then
    errors.raise("invalid", "the input is UTF-16, so nothing was sent (save it as UTF-8)")
  elseif first:find "^[%[{]" and (first:find("^[%[{]", -1) or (first:find "^%[" and first:find("^,", -1))) then
    local advice = first:find "^%[" and "`jq -c '.[]'` to send each item of the array, or `jq -c .` to send it whole"
    local message = "the input is JSON spread over several lines, and each message needs one line, so nothing was sent"
    errors.raise("invalid", "%s (pipe it through %s)", message, advice or "`jq -c .`")
  end
end

---A line that is wrong is reported and skipped; the others are sent.
---@param worker moonpost.Worker
---@param args table
---@param result table
---@param keyed moonpost.KeyedSends
local function send_lines(worker, args, result, keyed)
  local loop, number, begun = worker.loop, 0, false
  local pool = Pool.new(loop, AT_ONCE)
  local progress <close> = output.progress(loop, "sent")
  local limit = worker.app.limits.body
  for line in lines(loop, limit + BOM_AND_CR) do
    local too_long = #line > limit + BOM_AND_CR
    number, line = number + 1, too_long and "" or trimmed(line)
    local this = number
    if not begun and line ~= "" then
      check_format(line)
    end
    begun = begun or too_long or line ~= ""
    ---@type boolean, any
    local ok, envelope = true, nil
    if too_long then
      ok, envelope = false, ("it is longer than the limit of %d bytes (limits.body)"):format(limit)
    elseif line ~= "" then
      ok, envelope = pcall(envelope_of, worker, args, line)
    end
    if not ok then
      result.refused = result.refused + 1
      loop.host.log(("moonpost: line %d: %s\n"):format(this, text.line(tostring(envelope))))
    elseif envelope then
      pool:add(function()
        local _, err = worker.producer:send(envelope)
        if err then
          errors.raise(err.code, "line %d: %s; lines from here on may not have been sent", this, err.message)
        end
        keyed:add(envelope)
        progress.done, result.accepted = progress.done + 1, result.accepted + 1
      end)
    end
  end
  pool:finish()
end

---@param args table
local function read_headers(args)
  for _, header in ipairs(args.header) do
    local name, value = header:match "^([^=]+)=(.*)$"
    if not name then
      errors.raise("usage", "--header takes NAME=VALUE, not %s", text.quote(header))
    end
    args.headers = args.headers or {}
    args.headers[name] = value
  end
end

---@param loop moonpost.Loop
---@param args table
---@return integer status
function send.run(loop, args)
  if args.id and not args.data then
    errors.raise("usage", "--id would give every line the same id (try --id-field NAME)")
  end
  read_headers(args)
  local worker <close> = common.open_to_operate(loop, args)
  local result = { accepted = 0, refused = 0 }
  local envelope = args.data and envelope_of(worker, args, trimmed(args.data))
  if not envelope then
    local options = { delay = args.delay, headers = args.headers, key = args.key }
    outgoing.envelope(worker, worker.app, args.route, "", options, nil, true)
  end
  local keyed = KeyedSends.new(worker)
  worker:start()
  if envelope then
    errors.check(worker.producer:send(envelope))
    keyed:add(envelope)
    result.id, result.accepted = text.utf8(envelope.id), 1
  else
    send_lines(worker, args, result, keyed)
  end
  local in_lines = (args.key or args.key_field) and not args.delay and keyed:await()
  worker:stop()

  local counts, route = worker.tally.sends, worker.app.routes[args.route]
  result.queued = in_lines or (route.check and not args.delay) and 0 or result.accepted - counts.confirmed
  result.status = result.queued == 0 and "sent" or args.delay and "scheduled" or "queued"
  local what = envelope and result.id or output.count(result.accepted, "message")
  if args.json then
    output.json(result)
  elseif result.status == "queued" then
    local why = counts.refused > 0
        and "RabbitMQ refused %d (is a queue bound?); after the route's retries comes the failed store"
      or in_lines and "up to %d still wait in their keys' lines, from which a scanner will deliver them"
      or "RabbitMQ is away or busy, so a scanner will deliver %d from the outbox"
    output.line("queued %s: %s", what, why:format(result.queued))
  else
    output.line(
      "%s %s%s",
      result.status,
      what,
      result.refused > 0 and "; skipped " .. output.count(result.refused, "line") or ""
    )
  end
  return result.refused > 0 and 1 or 0
end

return send
