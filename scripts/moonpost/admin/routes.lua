-- Every route of the HTTP side, and the answers that take only a few lines.

local delayed = require "moonpost.admin.delayed"
local errors = require "moonpost.errors"
local failures = require "moonpost.admin.failures"
local fleet = require "moonpost.operations.fleet"
local history = require "moonpost.ledger.history"
local keys = require "moonpost.admin.keys"
local metrics = require "moonpost.admin.metrics"
local native = require "moonpost.native"
local repair = require "moonpost.admin.repair"
local reply = require "moonpost.admin.reply"
local send = require "moonpost.admin.send"
local text = require "moonpost.text"
local trace = require "moonpost.operations.trace"
local waiting = require "moonpost.admin.waiting"

local PLAIN = "text/plain; charset=utf-8"
-- The page waits for the history before it looks again, so a Redis that has just frozen must not hold it up.
local HISTORY_SECONDS = 2
local FILE_TYPES = { html = "text/html", css = "text/css", js = "text/javascript", svg = "image/svg+xml" }

---@alias moonpost.Answer fun(admin: moonpost.Admin, request: moonpost.Request, ...: string): moonpost.Reply

---@class moonpost.AdminRoute
---@field [1] string The method.
---@field [2] string A pattern for the path, whose captures are the arguments.
---@field run moonpost.Answer
---@field message? boolean The body is a message, and has a message's limit.
---@field edit? boolean The body has a message's limit, but the token that only sends does not open it.
---@field redis? boolean Someone is waiting, so it is refused at once while Redis is away.

---@type moonpost.Answer
local function healthy()
  return reply.bytes(200, PLAIN, "ok\n")
end

---Anyone may ask, so the answer names no address and quotes no server.
---@type moonpost.Answer
local function ready(admin)
  local worker, away = admin.worker, {}
  if worker:ready() then
    return reply.bytes(200, PLAIN, "ready\n")
  end
  for _, link in ipairs(worker:links()) do
    away[#away + 1] = link.trouble and link.name or nil
  end
  local why = away[1] and "no connection for " .. table.concat(away, ", ") or "a role is not working yet"
  return reply.bytes(503, PLAIN, ("not ready: %s\n"):format(worker.stopping and "stopping" or why))
end

---@type moonpost.Answer
local function page_file(admin, _, name)
  name = name or "index.html"
  local file <close> = io.open(admin.worker.host.system.scripts .. "/moonpost/admin/page/" .. name, "rb")
  if not file then
    return errors.raise("missing", "the dashboard has no file %s", text.quote(name))
  end
  return reply.bytes(200, FILE_TYPES[name:match "%l+$"] .. "; charset=utf-8", file:read "a")
end

---@type moonpost.Answer
local function show_metrics(admin)
  local written = metrics.render(admin.worker, admin.monitor:read(), admin.monitor:lag())
  return reply.bytes(200, "text/plain; version=0.0.4; charset=utf-8", written)
end

---@type moonpost.Answer
local function show_overview(admin)
  admin.monitor:look_for_alarm()
  return reply.json(admin.monitor:read())
end

---@type moonpost.Answer
local function show_history(admin, request)
  local worker, since = admin.worker, request:parameters({ since = "number" }).since or 0
  return reply.json { samples = history.read(worker.ledger, since, worker.loop.now() + HISTORY_SECONDS) }
end

---@param paused boolean
---@return moonpost.Answer
local function pausing(paused)
  return function(admin, _, name)
    local consumers = admin.worker.app.consumers
    if not consumers[name] then
      errors.raise("missing", "unknown consumer %s (%s)", text.quote(name), text.suggest(name, consumers))
    end
    fleet.pause(admin.worker, name, paused)
    return reply.json { consumer = name, paused = paused }
  end
end

---@type moonpost.Answer
local function reload(admin)
  local answers, silent = fleet.reload(admin.worker)
  return reply.json { workers = native.json.array(answers), silent = native.json.array(silent) }
end

---@type moonpost.Answer
local function show_trace(admin, request)
  local given = request:parameters { id = "text", routing_key = "text" }
  if (given.id or "") == "" then
    errors.raise("invalid", "say which message: /api/trace?id=ID")
  end
  local seen = trace.read(admin.worker, given.id, given.routing_key)
  for _, record in ipairs(seen.failures) do
    record.cause = native.hex(record.cause)
  end
  return reply.json(seen)
end

---@type moonpost.AdminRoute[]
local ROUTES = {
  { "POST", "^/api/send/(.+)$", run = send, message = true },
  { "GET", "^/healthz$", run = healthy },
  { "GET", "^/readyz$", run = ready },
  { "GET", "^/metrics$", run = show_metrics },
  { "GET", "^/api/overview$", run = show_overview },
  { "GET", "^/api/history$", run = show_history, redis = true },
  { "POST", "^/api/consumers/([^/]+)/pause$", run = pausing(true), redis = true },
  { "POST", "^/api/consumers/([^/]+)/resume$", run = pausing(false), redis = true },
  { "POST", "^/api/reload$", run = reload, redis = true },
  { "GET", "^/api/causes$", run = failures.causes, redis = true },
  { "GET", "^/api/failures$", run = failures.list, redis = true },
  { "GET", "^/api/failures/([^/]+)$", run = failures.show, redis = true },
  { "GET", "^/api/failures/([^/]+)/body$", run = failures.body, redis = true },
  { "GET", "^/api/failures/([^/]+)/text$", run = repair.text, redis = true },
  { "GET", "^/api/failures/([^/]+)/spec$", run = repair.spec, redis = true },
  { "POST", "^/api/failures/([^/]+)/replay$", run = repair.replay, redis = true, edit = true },
  { "POST", "^/api/failures/([^/]+)/undo$", run = repair.undo, redis = true },
  { "POST", "^/api/jobs$", run = failures.start_job, redis = true },
  { "GET", "^/api/jobs$", run = failures.list_jobs, redis = true },
  { "GET", "^/api/jobs/([^/]+)$", run = failures.show_job, redis = true },
  { "DELETE", "^/api/jobs/([^/]+)$", run = failures.stop_job, redis = true },
  { "GET", "^/api/delayed$", run = delayed.list, redis = true },
  { "DELETE", "^/api/delayed$", run = delayed.cancel, redis = true },
  { "GET", "^/api/keys$", run = keys.list, redis = true },
  { "POST", "^/api/keys/release$", run = keys.release, redis = true },
  { "GET", "^/api/waiting$", run = waiting.list, redis = true },
  { "GET", "^/api/waiting/([^/]+)$", run = waiting.show, redis = true },
  { "POST", "^/api/waiting/([^/]+)/wake$", run = waiting.ending "wake", redis = true },
  { "POST", "^/api/waiting/([^/]+)/cancel$", run = waiting.ending "cancel", redis = true },
  { "POST", "^/api/waiting/([^/]+)/undo$", run = waiting.ending "undo", redis = true },
  { "GET", "^/api/trace$", run = show_trace, redis = true },
  { "GET", "^/$", run = page_file },
}
for ending in pairs(FILE_TYPES) do
  ROUTES[#ROUTES + 1] = { "GET", "^/page/([%l-]+%." .. ending .. ")$", run = page_file }
end

local routes = {}

---Raises if there is none.
---@param request moonpost.Request
---@return moonpost.AdminRoute
---@return string[] arguments
function routes.find(request)
  local method, allowed = request.method == "HEAD" and "GET" or request.method, {}
  for _, route in ipairs(ROUTES) do
    local found, _, argument = request.path:find(route[2])
    if found and route[1] == method then
      return route, { argument and native.url_decode(argument) }
    end
    allowed[#allowed + 1] = found and route[1]
  end
  local path, allow = text.quote(request.path), table.concat(allowed, ", ")
  if not allowed[1] then
    errors.raise("missing", "nothing is served at %s", path)
  end
  return reply.wrong_method(path, allow)
end

return routes
