-- Checks a mail, and lays it out as an envelope, headers and a tree of parts for libcurl to write as MIME.

local effect = require "moonpost.clients.effect"
local errors = require "moonpost.errors"
local header = require "moonpost.clients.mail_header"
local text = require "moonpost.text"

local MAX_SIZE, MAX_RECIPIENTS = 32 * 1024 * 1024, 1000

local FIELDS = {
  from = "any",
  to = "any",
  cc = "any",
  bcc = "any",
  reply_to = "any",
  subject = "string",
  text = "string",
  html = "string",
  attachments = "table",
  headers = "table",
  timeout = "any",
}
local ATTACHMENT = { filename = "string", content = "string", type = "string", cid = "string" }
local TYPES = {
  csv = "text/csv",
  gif = "image/gif",
  htm = "text/html",
  html = "text/html",
  ics = "text/calendar",
  jpeg = "image/jpeg",
  jpg = "image/jpeg",
  json = "application/json",
  pdf = "application/pdf",
  png = "image/png",
  svg = "image/svg+xml",
  txt = "text/plain",
  xml = "application/xml",
  zip = "application/zip",
}
local BYTES, LONGEST_LINE = "application/octet-stream", 998
local OUR_HEADERS = " from to cc bcc reply-to subject date message-id mime-version "

local message = {}

---@param format string
---@param ... any
local function refuse(format, ...)
  errors.raise("invalid", "mail: " .. format, ...)
end

---@param place string
---@param value any
---@return moonpost.ParsedMailbox[]
local function mailboxes(place, value)
  local is_list = type(value) == "table" and (value[1] ~= nil or next(value) == nil)
  local list = {}
  for index, item in ipairs(is_list and value or { value }) do
    local mailbox, reason = header.mailbox(place, item)
    if not mailbox then
      -- A bad sender is the app's own setting, which may be mended before the next attempt.
      error(errors.new("invalid", reason --[[@as string]], { permanent = place ~= "from" or nil }), 0)
    elseif index > MAX_RECIPIENTS then
      errors.raise("limit", "mail: %s has more than %d addresses: send several mails", place, MAX_RECIPIENTS)
    end
    list[index] = mailbox
  end
  return list
end

---@param kind "plain"|"html"
---@param content string
---@return moonpost.MimePart
local function text_part(kind, content)
  if not utf8.len(content) then
    refuse("%s is not UTF-8 (send other bytes as an attachment)", kind == "html" and "html" or "text")
  end
  return {
    type = "text/" .. kind .. "; charset=UTF-8",
    encoding = utf8.len(content) == #content and "quoted-printable" or "base64",
    content = (content:gsub("\r?\n", "\r\n")),
  }
end

---@param content string
---@return boolean
local function is_7bit(content)
  for line in content:gmatch "[^\r\n]+" do
    if #line > LONGEST_LINE or line:find "[\0\128-\255]" then
      return false
    end
  end
  return not content:find "\r[^\n]"
end

---@param place string
---@param attachment moonpost.Attachment
---@return moonpost.MimePart
local function file_part(place, attachment)
  local kind, cid = attachment.type, attachment.cid
  if kind and (#kind > 200 or not kind:find "^[%w.+-]+/[%w.+-]+[ -~]*$") then
    refuse('%s: %s is not a media type (try "application/pdf")', place, text.quote(kind))
  elseif cid and (#cid > 200 or not cid:find "^[%w@._-]+$") then
    refuse('%s: the cid %s may hold only letters, digits and "@._-"', place, text.quote(cid))
  end
  local headers = header.disposition(cid and "inline" or "attachment", attachment.filename)
  local content, encoding = attachment.content, "base64"
  kind = kind or TYPES[attachment.filename:lower():match "%.(%w+)$"] or BYTES
  local lower = kind:lower()
  -- RFC 2046 allows no base64 for these, so what cannot go as plain lines goes as a plain file.
  if lower:find "^message/rfc822" and is_7bit(content) then
    content, encoding = content:gsub("\r?\n", "\r\n"), "7bit"
  elseif lower:find "^message/rfc822" or lower:find "^multipart/" then
    kind = BYTES
  elseif lower:find "^text/" and not lower:find "charset=" and (utf8.len(content) or #content) < #content then
    kind = kind .. "; charset=UTF-8"
  end
  return {
    type = lower:find "[; ]name=" and kind or kind .. ";\r\n " .. header.type_name(attachment.filename),
    headers = cid and ("%s\r\nContent-ID: <%s>"):format(headers, cid) or headers,
    encoding = encoding,
    content = content,
  }
end

---@param mail moonpost.Mail
local function check_content(mail)
  local size, count = #(mail.text or "") + #(mail.html or ""), 0
  for index, attachment in pairs(mail.attachments or {}) do
    if math.type(index) ~= "integer" then
      refuse 'attachments must be a list (try { { filename = "a.txt", content = "..." } })'
    end
    effect.check(("mail: attachments[%d]"):format(index), attachment, ATTACHMENT)
    if not (attachment.filename and attachment.content) then
      refuse("attachments[%d] needs a filename and a content", index)
    end
    size, count = size + #attachment.content, count + 1
  end
  if size > MAX_SIZE then
    local words = ("mail: its %d bytes are more than the limit of %d: send a link instead"):format(size, MAX_SIZE)
    error(errors.new("limit", words, { permanent = true }), 0)
  elseif not (mail.text or mail.html or count > 0) then
    refuse "give text, html or attachments"
  end
end

---@param mail moonpost.Mail
---@return moonpost.MimePart root
local function tree(mail)
  local attached, inline = {}, {}
  for _, index in ipairs(text.keys(mail.attachments or {})) do
    local attachment = mail.attachments[index]
    table.insert(
      attachment.cid and mail.html and inline or attached,
      file_part("attachments[" .. index .. "]", attachment)
    )
  end
  local html = mail.html and text_part("html", mail.html)
  if inline[1] then
    html = { type = 'multipart/related; type="text/html"', parts = { html, table.unpack(inline) } }
  end
  local plain = mail.text and text_part("plain", mail.text)
  local body = plain and html and { type = "multipart/alternative", parts = { plain, html } } or plain or html
  if body and body.parts and not attached[1] then
    return body
  elseif body then
    table.insert(attached, 1, body)
  end
  return { type = "multipart/mixed", parts = attached }
end

---Raises for a bad mail.
---@param mail moonpost.Mail
---@param default_from string
---@param unique string The left half of the Message-ID.
---@param now number Unix seconds.
---@return moonpost.MailWire wire Without the server's fields.
function message.compose(mail, default_from, unique, now)
  effect.check("mail", mail, FIELDS)
  check_content(mail)
  local from = mailboxes("from", { mail.from or default_from })
  local id = ("<%s@%s>"):format(unique, from[1].address:match "@([%w.-]+)$" or "moonpost.invalid")
  local headers = {
    os.date("!Date: %a, %d %b %Y %H:%M:%S +0000", math.floor(now)),
    "Message-ID: " .. id,
    header.mailboxes("From", from),
  }
  local recipients, named = {}, {}
  for _, field in ipairs { { "to", "To" }, { "cc", "Cc" }, { "bcc" }, { "reply_to", "Reply-To" } } do
    local list = mailboxes(field[1], mail[field[1]])
    headers[#headers + 1] = field[2] and list[1] and header.mailboxes(field[2], list) or nil
    for _, mailbox in ipairs(field[1] ~= "reply_to" and list or {}) do
      recipients[#recipients + 1], named[mailbox.address] = not named[mailbox.address] and mailbox.address or nil, true
    end
  end
  if not recipients[1] then
    refuse "there is no recipient: give to, cc or bcc"
  end
  headers[#headers + 1] = mail.subject and header.text("Subject", mail.subject)
  for _, name in ipairs(text.keys(mail.headers or {})) do
    if type(name) ~= "string" or not name:find "^[%w-]+$" or #name > 70 or type(mail.headers[name]) ~= "string" then
      refuse('headers: %s needs a plain name and a string (try { ["X-Name"] = "value" })', text.quote(name))
    elseif OUR_HEADERS:find(" " .. name:lower() .. " ", 1, true) or name:lower():find "^content%-t" then
      refuse("headers: %s is written from the mail's own fields: leave it out", text.quote(name))
    end
    headers[#headers + 1] = header.custom(name, mail.headers[name])
  end
  local international = from[1].address:find "[\128-\255]" and from[1].address
  for _, address in ipairs(recipients) do
    international = international or (address:find "[\128-\255]" and address)
  end
  local root = tree(mail)
  headers[#headers + 1] = "Content-Type: " .. root.type
  return {
    sender = from[1].address,
    recipients = recipients,
    utf8 = international,
    headers = headers,
    parts = root.parts,
    message_id = id,
    mail = setmetatable({ from = mail.from or default_from }, { __index = mail }),
  }
end

return message
