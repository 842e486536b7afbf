-- Sends mail through the server that MOONPOST_SMTP_URL names, and tells what a failure means for the attempt.

local Link = require "moonpost.clients.link"
local duration = require "moonpost.duration"
local effect = require "moonpost.clients.effect"
local errors = require "moonpost.errors"
local message = require "moonpost.clients.mail_message"
local native = require "moonpost.native"
local refusal = require "moonpost.clients.mail_refusal"
local text = require "moonpost.text"

local MAX_PENDING = 1024
local EXAMPLE = 'try "smtp://user:password@mail.example.org:587"'
local PORTS = { smtp = 25, smtps = 465 }
local SETTINGS = { starttls = true, ca = true, cert = true, key = true, hello = true, auth = true }
local STARTTLS = { required = true, optional = true, off = true }
local MECHANISMS =
  { plain = true, login = true, ["cram-md5"] = true, ["digest-md5"] = true, ntlm = true, gssapi = true }
-- Left to itself, libcurl prefers GSSAPI and NTLM, which a plain user and password seldom pass.
local BY_PASSWORD = "AUTH=PLAIN;AUTH=LOGIN;AUTH=CRAM-MD5"

local STAGES = {
  connect = "the connection",
  hello = "the greeting",
  starttls = "STARTTLS",
  login = "the login",
  sender = "the sender",
  recipient = "the recipient",
  data = "the mail",
  body = "the mail",
}
-- A failure in one of these keeps every mail from being sent.
local WAY_IN = { connect = true, hello = true, starttls = true, login = true }
local ADVICE = {
  certificate = ' (for a private CA, add "?ca=FILE" to MOONPOST_SMTP_URL)',
  starttls = ' (use "smtps://", or add "?starttls=off" to MOONPOST_SMTP_URL to send in the clear)',
  login = " (check the user and password in MOONPOST_SMTP_URL)",
  sender = " (check `from` or MOONPOST_MAIL_FROM, and the login)",
}

---@class (partial) moonpost.Scope
---@field mails? table<string, integer> How many mails each step has begun in this attempt, by its key.

---@class moonpost.MailClient
---@field link? moonpost.Link Whether the last mail got as far as the server's login.
---@field private worker moonpost.Worker
---@field private pending integer
local Client = {}
Client.__index = Client

---@param worker moonpost.Worker
---@return moonpost.MailClient
function Client.open(worker)
  local link = worker.log and Link.new(worker.loop, worker.log, "smtp")
  return setmetatable({ worker = worker, pending = 0, link = link }, Client)
end

---Each submission belongs to its caller, so there is nothing to release.
function Client.close() end

---@param url string?
---@param hostname string
---@return moonpost.SmtpServer?
---@return string address Host and port; or the reason.
local function parse_server(url, hostname)
  if not url then
    return nil, ("is not set (%s)"):format(EXAMPLE)
  end
  local parts, reason = native.parse_url(url)
  if not parts or not PORTS[parts.scheme] then
    return nil, ("is not an SMTP URL: %s (%s)"):format(reason or 'it must begin with "smtp://" or "smtps://"', EXAMPLE)
  elseif parts.path ~= "/" or parts.fragment or (parts.query or ""):find "@" then
    return nil, "has a path or a fragment: percent-encode any / # ? or @ in the password"
  end
  local server = { user = parts.user, password = parts.password, starttls = parts.user and "required" or "optional" }
  for pair in (parts.query or ""):gmatch "[^&]+" do
    local name, value = pair:match "^(%l+)=(.+)$"
    if
      not SETTINGS[name]
      or (name == "starttls" and not STARTTLS[value])
      or (name == "auth" and not MECHANISMS[value:lower()])
    then
      local advice = "starttls=required, optional or off; ca, cert or key=FILE; hello=NAME; auth=plain, login or ntlm"
      return nil, ("has an unknown setting (try %s)"):format(advice)
    end
    server[name] = native.url_decode(value)
  end
  if ((server.user or "") .. (server.password or "") .. (server.hello or "")):find "%c" then
    return nil, "holds a control character"
  end
  local host = parts.host:find ":" and "[" .. parts.host .. "]" or native.ascii_host(parts.host) or parts.host
  local address = host .. ":" .. (parts.port or PORTS[parts.scheme])
  server.url = ("%s://%s/%s"):format(parts.scheme, address, native.url_encode(server.hello or hostname))
  return server, address
end

---@param submission moonpost.MailSubmission Closed.
---@return boolean
local function in_doubt(submission)
  local stage, reply = submission:progress()
  return stage == "body" and not reply:find "^[45]"
end

---@param reply string
---@return string
local function tidy(reply)
  return text.line((reply:gsub("%s+", " "):gsub(" $", "")))
end

---@param wire moonpost.MailWire
---@param address string
---@param submission moonpost.MailSubmission Closed.
---@param code string
---@param reason string
---@param cause? string
---@return moonpost.Error
local function failure(wire, address, submission, code, reason, cause)
  local stage, reply, count = submission:progress()
  local recipient = stage == "recipient" and wire.recipients[count] or nil
  local fields = { uncertain = in_doubt(submission) or nil }
  local words = text.line(reason) .. (ADVICE[cause] or "")
  if cause == "utf8" then
    code, words = "refused", ("it has no SMTPUTF8, so it cannot take the address %s"):format(wire.utf8)
    fields = wire.utf8 ~= wire.sender and { permanent = true, recipient = wire.utf8 } or {}
  elseif cause == "mechanism" then
    code, words = "refused", 'it offers no way to log in that can be used (check "auth=" in MOONPOST_SMTP_URL)'
  elseif reply:find "^[45]%d%d" and not cause then
    code, fields = "refused", { status = tonumber(reply:sub(1, 3)), recipient = recipient }
    fields.permanent = refusal.is_permanent(stage, reply) or nil
    local what = STAGES[stage] .. (recipient and " " .. recipient or "")
    words = ("it refused %s: %s%s"):format(what, tidy(reply), reply:find "^5" and ADVICE[stage] or "")
  elseif fields.uncertain then
    words = words .. ", and it may have taken the mail"
  end
  return errors.new(code, ("SMTP server %s: %s"):format(address, words), fields)
end

---@param scope moonpost.Scope
---@param wire moonpost.MailWire
---@param address string
---@param deadline number
---@param timeout number
---@return moonpost.MailResult?
---@return moonpost.Error?
---@return string? cause
---@return moonpost.MailStage? stage Where it failed.
local function submit(scope, wire, address, deadline, timeout)
  local pending <close> = effect.new(scope, in_doubt)
  local submission, reason = scope.worker.host.mail.start(pending.id, wire)
  if not submission then
    return nil, errors.new("unavailable", "mail: " .. reason), nil
  end
  local code, cause = "timeout", nil
  if pending:wait(submission, deadline - scope.worker.loop.now()) then
    reason, cause = select(2, submission:result())
    code = cause and "tls" or "unavailable"
  else
    reason = "it did not finish within " .. duration.format(timeout)
  end
  submission:close()
  local stage, reply = submission:progress()
  if stage == "body" and reply:find "^2" then
    effect.happened(scope)
    return { message_id = wire.message_id, recipients = wire.recipients, reply = tidy(reply) }
  elseif stage == "idle" then
    return { message_id = wire.message_id, recipients = {}, reply = tidy(reply) }
  end
  local err = failure(wire, address, submission, code, reason or "it gave no verdict", cause)
  scope.uncertain = scope.uncertain or err.uncertain
  return nil, err, cause, stage
end

---Inside a step it is the same on every attempt, so that a receiver can drop a repeat.
---@private
---@param scope moonpost.Scope
---@return string
function Client:unique(scope)
  local key = scope.step_key
  if not key then
    return self.worker:uuid()
  end
  -- Tasks that the step spawns share its key, so they must share the count.
  local owner = scope.attempt or scope
  owner.mails = owner.mails or {}
  owner.mails[key] = (owner.mails[key] or 0) + 1
  return native.hex(native.digest(key)) .. "." .. owner.mails[key]
end

---Gives back a place in the queue, however its mail ends.
function Client:__close()
  self.pending = self.pending - 1
end

---@private
---@param scope moonpost.Scope
---@param wire moonpost.MailWire
---@param timeout number
---@return moonpost.MailResult?
---@return moonpost.Error?
function Client:deliver(scope, wire, timeout)
  local worker, host = self.worker, self.worker.host
  local server, address = parse_server(worker:setting "SMTP_URL" or host.mail.url, host.hostname)
  if not server then
    return nil, errors.new("invalid", "MOONPOST_SMTP_URL " .. address)
  elseif self.pending >= MAX_PENDING then
    return nil, errors.new("limit", ("%d mails wait for %s already: lower `concurrency`"):format(MAX_PENDING, address))
  end
  for name, value in pairs(server) do
    wire[name] = value
  end

  self.pending = self.pending + 1
  local _ <close> = self
  local span <close> = effect.span(scope, "mail", address)
  local deadline = worker.loop.now() + timeout
  wire.mechanisms = server.auth and "AUTH=" .. server.auth:upper() or BY_PASSWORD
  local result, err, cause, stage = submit(scope, wire, address, deadline, timeout)
  if cause == "mechanism" and not server.auth then
    wire.mechanisms = nil
    local _
    result, err, _, stage = submit(scope, wire, address, deadline, timeout)
  end
  if span then
    span:answered(err)
  end
  if self.link and err and WAY_IN[stage] and cause ~= "utf8" then
    self.link:fail(err)
  elseif self.link and (result or stage) then
    self.link:recover()
  end
  return result, err
end

---@param scope moonpost.Scope
---@param mail moonpost.Mail
---@return moonpost.MailResult?
---@return moonpost.Error?
function Client:send(scope, mail)
  local worker, host = self.worker, self.worker.host
  local from = worker:setting "MAIL_FROM" or ("moonpost@" .. host.hostname)
  local wire = message.compose(mail, from, self:unique(scope), host.time())
  return self:deliver(scope, wire, effect.timeout("mail", mail.timeout))
end

---Connects and logs in, and sends nothing.
---@param seconds number
---@return moonpost.Error? err
function Client:try(seconds)
  local wire = { sender = "", recipients = {}, headers = {}, parts = { { content = "" } } }
  return (
    select(2, self:deliver({ worker = self.worker } --[[@as any]], wire --[[@as any]], seconds))
  )
end

return Client
