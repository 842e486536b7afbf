-- Mails `{ email, subject, content }`. The content is a visitor's text, so it never becomes markup.

local moonpost = require "moonpost"

local PAGE = '<!DOCTYPE html><html><body><h2>%s</h2><p style="white-space: pre-wrap">%s</p></body></html>'

return function(msg)
  local notice, escape = msg.data, moonpost.html.escape
  for _, field in ipairs { "email", "subject", "content" } do
    if type(notice) ~= "table" or type(notice[field]) ~= "string" then
      return msg:reject("the message has no " .. field)
    end
  end
  msg:step("mail", function()
    return moonpost.mail.send {
      to = notice.email,
      subject = notice.subject,
      text = notice.content,
      html = PAGE:format(escape(notice.subject), escape(notice.content)),
    }
  end)
end
