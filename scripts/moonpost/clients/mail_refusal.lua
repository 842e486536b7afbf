-- Tells whose fault an SMTP refusal is: this mail's, ours, or the server's for now. Only the first is permanent.
--
-- Many servers wait for the recipient to say that they want a login, will not relay for us, or have had enough for the
-- day, and say it with the same 550 as "no such user". Taken for permanent, that would fail every mail in the queue.

-- RFC 3463's codes, less their "5.", that can only be about the recipient or the mail.
local MAIL_CODES = " 1.1 1.2 1.3 1.4 1.6 1.10 2.1 2.2 2.3 3.4 6.0 6.1 6.2 6.3 6.5 6.7 "
-- Those that leave it to the words. Any other is about the sender, a policy, or the state of the server.
local OPEN_CODES = " 0.0 1.0 2.0 3.0 4.1 4.4 5.0 5.2 5.4 "

local MAIL_WORDS = { "mailbox[%a ]* full", "mailbox[%a ]* quota", "over quota", "size", "too large", "too big" }
local OTHER_WORDS = {
  "relay",
  "rcpthosts",
  "sender",
  "sending",
  "send ?as",
  "from address",
  "not verified",
  "auth",
  "log ?in",
  "tls",
  "helo",
  "quota",
  "limit",
  "%f[%a]rate%f[%A]",
  "too many",
  "throttl",
  "suspended",
  "temporar",
  "try again",
  "blocked",
  "bl[ao]cklist",
  "spamhaus",
  "reputation",
  "client host",
  "your ip",
}

local refusal = {}

---@param words string
---@param patterns string[]
---@return boolean
local function mentions(words, patterns)
  for _, pattern in ipairs(patterns) do
    if words:find(pattern) then
      return true
    end
  end
  return false
end

---@param stage moonpost.MailStage
---@param reply string
---@return boolean permanent No later attempt can succeed.
function refusal.is_permanent(stage, reply)
  local code, detail = reply:match "^5%d%d", reply:match "^5%d%d.5%.(%d+%.%d+)"
  local about_mail = stage == "recipient" or stage == "body" or (stage == "sender" and code == "552")
  if not (code and about_mail) or code:find "^53" then
    return false
  elseif detail and MAIL_CODES:find(" " .. detail .. " ", 1, true) then
    return true
  elseif detail and not OPEN_CODES:find(" " .. detail .. " ", 1, true) then
    return false
  end
  local words = reply:lower():gsub("%S*@%S*", "") -- An address may hold any word.
  if mentions(words, MAIL_WORDS) then
    return true
  elseif mentions(words, OTHER_WORDS) then
    return false
  elseif stage == "recipient" then
    return code == "501" or (code ~= "552" and not code:find "^50") -- A bare 552 here means "too many at once".
  end
  return not code:find "^50"
end

return refusal
