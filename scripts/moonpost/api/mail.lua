-- `moonpost.mail`: hands a mail to the SMTP server, and raises unless the server took it.

local errors = require "moonpost.errors"
local guard = require "moonpost.app.guard"

---@class moonpost.MailApi
local mail = {}

---@param message moonpost.Mail
---@return moonpost.MailResult
function mail.send(message)
  local scope = guard.scope()
  return errors.check(scope.worker:service("mail"):send(scope, message))
end

return mail
