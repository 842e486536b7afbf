-- An HTTP listener with limits on size, time and connections. The admin side and the webhooks each have one, and
-- give it a site, which says what is served.

local Request = require "moonpost.admin.request"
local errors = require "moonpost.errors"
local reply = require "moonpost.admin.reply"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

-- There are more connections than requests at work, so that the health routes answer while those all wait for a server.
local CONNECTIONS, AT_WORK = 384, 256
local CLIENT_SECONDS, LOOKUP_SECONDS = 10, 10
-- Large bodies share the room. A small one needs none of it, so a crowd of large ones cannot keep it out.
local BODY_ROOM, SMALL_BODY = 64 << 20, 64 << 10

---@class moonpost.ListenPlace
---@field variable string The one that named it.
---@field setting string As it was written.
---@field name string Its host, in lower case.
---@field address string
---@field port integer

---@class moonpost.Target
---@field run fun(): moonpost.Reply
---@field limit integer For the body.
---@field limit_name? string The setting that holds it.
---@field always? boolean It is served while the worker is busy or stopping.
---@field refused? fun(status: integer) Told when the listener turns the request away.

---Raises for a request that must not run. A body is only read once its head has passed this.
---@alias moonpost.Site fun(request: moonpost.Request): moonpost.Target

---@class moonpost.Listener
---@field url? string Once it listens.
---@field private loop moonpost.Loop
---@field private log moonpost.Log
---@field private site moonpost.Site
---@field private server moonpost.HttpServer
---@field private watch integer
---@field private stopping? boolean
---@field private at_work integer
---@field private changing integer Those of them that a clean stop waits for.
---@field private held integer The bytes of their bodies.
local Listener = {}
Listener.__index = Listener

---@param loop moonpost.Loop
---@param variable string
---@param name string
---@return string address An IPv4 one, if the name has both kinds.
local function resolve(loop, variable, name)
  if name:find ":" or name:find "^%d+%.%d+%.%d+%.%d+$" then
    return name
  end
  local waiter = {}
  local id = loop:watch(function()
    task.wake(waiter, true)
  end)
  local lookup <close> = loop.host.resolver.lookup(id, name)
  local found, reason = task.wait(waiter, LOOKUP_SECONDS)
  loop:unwatch(id)
  if found then
    found, reason = lookup:result()
  end
  for _, address in ipairs(found or {}) do
    if not address:find ":" then
      return address
    end
  end
  return found and found[1] or errors.raise("invalid", "%s: cannot find %s: %s", variable, text.quote(name), reason)
end

---Raises for a setting that is wrong.
---@param loop moonpost.Loop
---@param variable string
---@param setting string host:port
---@return moonpost.ListenPlace
function Listener.place(loop, variable, setting)
  local name, digits = setting:match "^%[([%x:.]+)%]:(%d+)$"
  if not name then
    name, digits = setting:match "^([%w._-]*):(%d+)$"
  end
  local port = math.tointeger(tonumber(digits))
  if not port or port > 65535 then
    return errors.raise("invalid", '%s: %s is not host:port (try "127.0.0.1:8479")', variable, text.quote(setting))
  end
  local address = name == "" and "0.0.0.0" or resolve(loop, variable, name)
  return { variable = variable, setting = setting, name = name:lower(), address = address, port = port }
end

---@param loop moonpost.Loop
---@param log moonpost.Log
---@param site moonpost.Site
---@return moonpost.Listener
function Listener.new(loop, log, site)
  return setmetatable({ loop = loop, log = log, site = site, at_work = 0, changing = 0, held = 0 }, Listener)
end

---Raises if it cannot listen there.
---@param place moonpost.ListenPlace
---@param largest integer The largest body that it must have room for.
---@param any_port? boolean Take a free port if that one is taken.
function Listener:listen(place, largest, any_port)
  local loop, address = self.loop, place.address
  self.watch = loop:watch(function()
    for arrival in self.server.next, self.server do
      loop:spawn(self.serve, self, arrival)
    end
  end)
  local function listen(port)
    return loop.host.admin.listen(self.watch, {
      address = address,
      port = port,
      connections = CONNECTIONS,
      seconds = CLIENT_SECONDS,
      room = math.max(BODY_ROOM, largest),
      small = SMALL_BODY,
    })
  end
  local server, port = listen(place.port)
  if not server and any_port then
    server, port = listen(0)
  end
  if not server then
    loop:unwatch(self.watch)
    local advice = "choose another address or port"
    errors.raise("refused", "%s: cannot listen on %s: %s (%s)", place.variable, place.setting, port, advice)
  end
  self.server = server --[[@as moonpost.HttpServer]]
  self.url = ("http://%s:%d/"):format(address:find ":" and "[" .. address .. "]" or address, port)
end

---@private
---@param request moonpost.Request
---@param dropped string?
---@return moonpost.Target
function Listener:screen(request, dropped)
  if dropped == "headers" then
    reply.refuse(431, "limit", "the request has more than 100 headers")
  end
  local target = self.site(request)
  local function refuse(status, ...)
    if target.refused then
      target.refused(status)
    end
    reply.refuse(status, ...)
  end
  local size = math.max(#request.body, tonumber(request.headers["content-length"]) or 0)
  if dropped == "limit" or size > target.limit then
    local setting = target.limit_name and (" (%s)"):format(target.limit_name) or ""
    refuse(413, "limit", "the body is over the limit of %d bytes%s", target.limit, setting)
  elseif
    dropped
    or (not target.always and self.at_work >= AT_WORK)
    or (size > SMALL_BODY and self.held >= BODY_ROOM)
  then
    refuse(503, "busy", "this worker has too many requests at work (try again shortly)")
  elseif not target.always and self.stopping then
    refuse(503, "unavailable", "this worker is stopping (try another)")
  end
  return target
end

---@private
---@param arrival moonpost.Arrival
---@return moonpost.Reply?
function Listener:run(arrival)
  local request = Request.new(arrival)
  local target = self:screen(request, arrival.dropped)
  if not arrival.body then
    return self.server:admit(arrival.ticket, target.limit)
  end
  local function count(sign)
    self.at_work, self.held = self.at_work + sign, self.held + sign * #request.body
    self.changing = self.changing + (request.method == "GET" and 0 or sign)
  end
  count(1)
  local _ <close> = setmetatable({}, {
    __close = function()
      count(-1)
    end,
  })
  return target.run()
end

---@param err any
---@return any
local function traced(err)
  return errors.is(err) and err or debug.traceback(tostring(err), 2)
end

---Runs a request, and turns an error into a reply. The test kit enters here.
---@param arrival moonpost.Arrival
---@return moonpost.Reply? answer Nothing if the body is still to come.
function Listener:answer(arrival)
  local ok, answer = xpcall(self.run, traced, self, arrival) ---@type boolean, any
  if not ok and not errors.is(answer) then
    self.log:error("an HTTP request met a fault in Moonpost: " .. answer)
    answer = errors.new("internal", "this request met a fault in Moonpost (see the worker's log)")
  end
  return not ok and reply.error(answer) or answer
end

---@private
---@param arrival moonpost.Arrival
function Listener:serve(arrival)
  local answer = self:answer(arrival)
  if answer then
    self.server:reply(arrival.ticket, answer.status, answer.headers, answer.body)
  end
end

---From now on it serves only what is always served.
function Listener:stop()
  self.stopping = true
end

---@return boolean
function Listener:idle()
  return self.changing == 0
end

function Listener:close()
  self.server:close()
  self.loop:unwatch(self.watch)
end

return Listener
