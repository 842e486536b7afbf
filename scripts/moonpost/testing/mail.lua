-- `t.mail`: an SMTP server in place of the mail binding, so that the real client runs over it. It takes every mail
-- unless it is told otherwise.

local errors = require "moonpost.errors"
local replies = require "moonpost.testing.replies"

local REPLY = { status = "number", text = "string", delay = "any", fail = "string" }
local FIELDS = { "from", "to", "cc", "bcc", "reply_to", "subject", "text", "html", "attachments", "headers" }

---@class moonpost.testing.MailReply
---@field status? integer The answer to the recipient: 250 by default, 4xx for "not now", 5xx for "never".
---@field text? string The words of a refusal, as in "5.7.1 relay not permitted".
---@field delay? string Virtual time until the answer or the failure.
---@field fail? "refuse"|"reset"|"stall" No connection; or the mail is taken, and then the link breaks or goes silent.

---The fields as the caller gave them, and the envelope.
---@class moonpost.testing.SentMail: moonpost.Mail
---@field recipients string[] The bare addresses of to, cc and bcc.
---@field message_id string
---@field time number Virtual Unix seconds.

---@class moonpost.testing.Mail
---@field sent moonpost.testing.SentMail[] Those that the server took, oldest first.
---@field private world moonpost.testing.World
---@field private stubs { address: string, replies: moonpost.testing.MailReply[] }[] Newest first.
local Mail = {}
Mail.__index = Mail

---@param world moonpost.testing.World
---@return moonpost.testing.Mail
function Mail.new(world)
  return setmetatable({ world = world, sent = {}, stubs = {} }, Mail)
end

---Answers the mails to an address with each reply in turn; the last one repeats. The newest stub that matches is used.
---@param address string "*" matches any.
---@param ... moonpost.testing.MailReply
function Mail:stub(address, ...)
  if type(address) ~= "string" then
    errors.raise("invalid", 'a stub needs an address or "*" (try t.mail:stub("ann@example.org", { status = 550 }))')
  end
  local list = { ... or {}, select(2, ...) }
  for _, reply in ipairs(list) do
    replies.check(reply, REPLY)
  end
  table.insert(self.stubs, 1, { address = address, replies = list })
end

---A mail needs no stub.
---@return string[]
function Mail:unstubbed()
  return {}
end

---@package
---@param recipients string[]
---@return moonpost.testing.MailReply
---@return integer recipient The one that it is about.
function Mail:answer(recipients)
  for _, stub in ipairs(self.stubs) do
    for index, address in ipairs(recipients) do
      if stub.address == address or stub.address == "*" then
        return replies.take(stub.replies), index
      end
    end
  end
  return {}, #recipients
end

---@param machine moonpost.testing.Machine
---@return moonpost.MailBinding
function Mail:binding(machine)
  local binding = { url = "smtp://mail.test" }
  function binding.start(id, wire)
    local reply, recipient = self:answer(wire.recipients)
    local status, answer = reply.status or 250, ""
    local stage = reply.fail == "refuse" and "connect" or status >= 400 and "recipient" or "body"
    if stage == "body" then
      local sent = { recipients = wire.recipients, message_id = wire.message_id, time = machine.host.time() }
      for _, field in ipairs(FIELDS) do
        sent[field] = wire.mail[field]
      end
      self.sent[#self.sent + 1] = sent
    end
    return {
      result = function()
        if reply.fail or stage ~= "body" then
          return nil, replies.FAILURES[reply.fail] or "the recipient was refused"
        end
        return true
      end,
      progress = function()
        return stage, answer, recipient
      end,
      close = replies.deliver(self.world, reply, function()
        answer = reply.fail and ""
          or ("%d %s\r\n"):format(status, stage == "body" and "OK" or reply.text or "as the stub says")
        machine:signal(id)
      end),
    }
  end
  return binding
end

return Mail
