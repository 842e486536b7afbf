-- Tells which failures have the same cause: those whose errors are alike once the values in them are taken out.
--
-- Nothing marks a value in a text, so this goes by a word's shape and by its neighbours. A handler whose errors come
-- out wrong names their cause itself.

local text = require "moonpost.text"

local MAX_ERROR, MAX_CAUSE, MAX_CUT_CAUSE = 2100, 400, 120
-- Marks for a value and for the start of a word that must stay. An error's own control characters become spaces.
local VALUE, KEPT = "\1", "\2"

---@param words string
---@return table<string, true>
local function set(words)
  local members = {}
  for word in words:gmatch "%S+" do
    members[word] = true
  end
  return members
end

---What follows one of these says what went wrong.
local VERDICTS = set "error errors errno sqlstate status state reason message msg type title detail description"
local BEFORE_CODE = set "error exit status response decline"
local BEFORE_STATUS = set "http smtp returned answered responded replied got gave said refused"
---What follows one of these in quotes is a name in the program or its schema.
local PARTS = set [[field local global upvalue method function module column table relation constraint index key
  step transaction route exchange queue consumer property parameter attribute header reading type]]
---What follows one of these is a value, even if it looks like a word or a status.
local THINGS = set [[order invoice customer user account tenant merchant company recipient product item sku article
  cart shipment parcel ticket payment refund booking subscription job row line page record batch id number no city
  country coupon amount total price balance sum quantity limit size of only than need needs have has requested
  available at port after position offset]]
local BEFORE_NAME = set [[customer user account tenant merchant company recipient product item article city country
  name for]]
local AFTER_VALUE = set "is are was were has does exceeds of"
local UNITS = set [[ms s sec secs second seconds min minute minutes h hour hours day days b kb mb gb kib mib gib byte
  bytes g kg am pm cent cents]]
local COUNTED = set "item row record line attempt time check unit character message"
local DATES = set [[Jan Feb Mar Apr May Jun Jul Aug Sep Sept Oct Nov Dec January February March April June July August
  September October November December Mon Tue Wed Thu Fri Sat Sun Monday Tuesday Wednesday Thursday Friday Saturday
  Sunday]]
---Any other word in capitals is taken for a currency, a country, a coupon or the like.
local TERMS = set [[HTTP HTTPS SMTP SQL JSON XML CSV PDF TLS SSL DNS TCP API URL ID IP CPU EOF VAT IBAN SKU NULL NOT OK
  GET POST PUT PATCH DELETE HEAD SELECT INSERT UPDATE ERROR FATAL DETAIL HINT SQLSTATE ERR WRONGTYPE OOM NOAUTH NOPERM
  DECLINED EXPIRED REFUSED REJECTED DENIED FAILED INVALID CANCELLED CANCELED PENDING BLOCKED TIMEOUT UNAVAILABLE
  INTERNAL UNKNOWN FORBIDDEN UNAUTHORIZED UNAUTHENTICATED ABORTED ECONNREFUSED ECONNRESET ECONNABORTED ETIMEDOUT
  ENOTFOUND EHOSTUNREACH ENETUNREACH EPIPE ENOENT EACCES EPERM EEXIST ENOSPC EMFILE EAGAIN]]
local SIGNS = { "%$", "€", "£", "¥", "₹", "₩", "₽", "₺" }

---The statuses that HTTP, SMTP and the common proxies use. Any other number needs a word before it that says so.
local STATUSES = { { 400, 431 }, { 450, 455 }, { 499, 535 }, { 550, 556 }, { 598, 599 } }

---@param number integer
---@return boolean
local function is_assigned_status(number)
  for _, range in ipairs(STATUSES) do
    if number >= range[1] and number <= range[2] then
      return true
    end
  end
  return false
end

---The words around one, in lower case.
---@class moonpost.Neighbours
---@field earlier string The one before the last.
---@field before string
---@field gap string What stands between that and the word.
---@field after string The next as it is written, if only a space comes between.

---@param near moonpost.Neighbours
---@return boolean
local function follows_verdict(near)
  local last = near.before:match "[^_]*$"
  local in_json = near.gap:find '^\\?":' ~= nil
  return VERDICTS[last]
    or (last == "code" and (in_json or BEFORE_CODE[near.earlier] or BEFORE_CODE[near.before:match "^%l+_?":sub(1, -2)]))
    or near.before == "statuscode"
    or near.before == "errorcode"
    or false
end

---Status 404 is another cause than status 503, but order 404 is the same cause as order 503.
---@param word string
---@param near moonpost.Neighbours
---@return boolean
local function is_code(word, near)
  local number = word:find "^[45]%d%d$" and tonumber(word) --[[@as integer?]]
  local after, gap = near.after, near.gap
  if UNITS[after:lower()] or COUNTED[after:gsub("s$", "")] or gap:find "[#\1]" then
    return false
  elseif follows_verdict(near) then
    return #word <= 5 and word:find "^%w+$" ~= nil
  elseif not number or (after:find "^%u%u%u$" and not TERMS[after]) then
    return false
  elseif BEFORE_STATUS[near.before] or text.starts(near.before, "http/") then
    return true
  end
  local of_thing = THINGS[near.before:match "[^_]*$"] or (gap == " " and near.before == VALUE) or gap:find "[=,]"
  return is_assigned_status(number) and not of_thing and not AFTER_VALUE[after]
end

---@param word string Without a digit.
---@return boolean random It mixes the cases as no name in a program does.
local function looks_random(word)
  local _, capitals = word:gsub("%u", "")
  if capitals < 2 or not word:find "%l" or word:find "Error$" or word:find "Exception$" then
    return false
  end
  return word:find "^%l+[_-]%a+$" ~= nil or (#word >= 10 and capitals >= 0.3 * #word)
end

---@param word string
---@param near moonpost.Neighbours
---@param shouted boolean The whole text is in capitals.
---@return boolean
local function is_value(word, near, shouted)
  local named = BEFORE_NAME[near.before] and near.gap:find "^:? $"
  if word:find "%d" then
    return not is_code(word, near)
  elseif word:find "@" or word:find "^%.?/." or word:find "/.*[/.]" or DATES[word] or looks_random(word) then
    return true
  elseif near.gap == "=" then
    return not follows_verdict(near)
  elseif near.before == VALUE and near.gap == " " and UNITS[word:lower()] then
    return true
  elseif word:find "^%u[%u-]+$" then
    return not (shouted or TERMS[word] or follows_verdict(near) and near.before ~= "error")
  end
  return word:find "%-.*%-" ~= nil
    or word:find "^[a-f][a-f][a-f][a-f][a-f][a-f]+$" ~= nil
    or (named and word:find "^[%u\xC3-\xF4]" or named and word:find "%-") ~= nil
end

---@param quoted string What stands between the quotes.
---@param lead string What comes before them.
---@param follows string What comes after them.
---@return boolean
local function is_quoted_value(quoted, lead, follows)
  local earlier, before, gap = lead:lower():match "([%a_]*)[^%a_]-([%a_]+)([^%a_]*)$"
  local near = { earlier = earlier or "", before = before or "", gap = gap or "" }
  local is_key = follows == ":" and lead:find "[{,]%s*$"
  local is_function = lead:find "argument #%d+ to $"
  return not (
    is_key
    or is_function
    or PARTS[before]
    or follows_verdict(near --[[@as any]])
    or quoted:find "^%u+_[%u_]+$"
  )
end

---@param reason string
---@return string
local function without_quoted_values(reason)
  local parts, from, at = {}, 1, 1
  while true do
    local open, _, quote = reason:find("([\"'`])", at)
    if not open then
      return table.concat(parts) .. reason:sub(from)
    end
    -- An apostrophe, as in "can't" or "O'Brien", neither opens nor closes.
    local close = not reason:sub(open - 1, open - 1):find "%w"
      and reason:find(quote .. "%f[^%w" .. quote .. "]", open + 1)
    close = reason:sub(open + 1, open + 1) == quote and open + 1 or close
    local lead = reason:sub(math.max(1, open - 40), open - 1)
    if close and is_quoted_value(reason:sub(open + 1, close - 1), lead, reason:sub(close + 1, close + 1)) then
      parts[#parts + 1], from = reason:sub(from, open) .. VALUE, close
    end
    at = (close or open) + 1
  end
end

---@param reason string
---@return string
local function without_values(reason)
  local near, shouted, in_name = { earlier = "", before = "" }, not reason:gsub("%S+%.lua: ", ""):find "%l", false
  return (
    reason:gsub(
      "([^%w_/\1\2\x80-\xFF]*)([%w_/\1\2\x80-\xFF][%w_/\1\2\x80-\xFF@.%%+'-]*)()",
      function(gap, whole, following)
        local word, ending = whole:match "^(.-)([.'-]*)$"
        near.gap, near.after = gap, ending == "" and reason:match("^ (%a+)", following) or ""
        local kept = word:find(KEPT) or word:find "^[%w_/.-]+%.lua$"
        in_name = in_name and gap == " " and word:find "^[%u\xC3-\xF4]" ~= nil
        local value = not kept and (in_name or word:find(VALUE) or is_value(word, near, shouted))
        in_name = value and (in_name or BEFORE_NAME[near.before] and not word:find "%d")
        if COUNTED[word] and near.before == VALUE then
          word = word .. "s"
        end
        near.earlier, near.before = near.before, value and not word:find "^HTTP/" and VALUE or word:lower()
        return gap .. (value and VALUE or word) .. ending
      end
    )
  )
end

---@param url string Less its scheme, and with any punctuation that follows it.
---@return string
local function host_of(url)
  local address, ending = url:match "^(.-)([:,.;]?)$"
  local host = address:match "^[^/?]*":match "[^@]*$":gsub(":%d+", ""):gsub("%f[%w][%a-]*%d[%w-]*", VALUE)
  return KEPT .. host .. ending
end

---An error's text, less its line numbers and its values.
---@param reason string
---@return string
local function pattern_of(reason)
  reason = reason:sub(1, MAX_ERROR):gsub("\nstack traceback:.*", ""):gsub("[%s%c]+", " "):gsub(" $", "")
  if reason:find "%.lua:%d+: assertion failed!$" then
    return reason -- Only its line tells one bare `assert` from another.
  end
  -- Where a text was cut depends on the length of its values.
  local whole, cut = reason:gsub("%S*%.%.%. %(cut from %d+ bytes%)$", "")
  local limit = (cut > 0 or (#whole > MAX_CUT_CAUSE and whole:find "%.%.%.$")) and MAX_CUT_CAUSE or MAX_CAUSE
  reason = whole:gsub("%.lua:%d+:", ".lua:"):gsub("=%b()", "=(" .. VALUE .. ")"):gsub("“(.-)”", '"%1"')
  reason = reason:gsub("%f[%a]%a+://([^%s\"'<>()]+)", host_of)
  for _, sign in ipairs(SIGNS) do
    reason = reason:gsub("%u*" .. sign, VALUE)
  end
  reason = without_values(without_quoted_values(reason .. " ")):gsub(KEPT, ""):gsub("[#+-]+\1", VALUE)
  -- A date, an amount with its currency, and a list of any length are one value each.
  reason = reason:gsub("([\"'])\1%1[, ]+%f[\"']", ""):gsub("\1[\1 ,:;/+.-]*\1", VALUE):gsub(VALUE, "#")
  return (
    reason:gsub(" $", ""):sub(1, limit):gsub("[\xC2-\xF4][\x80-\xBF]?[\x80-\xBF]?$", function(last)
      return utf8.len(last) and last or ""
    end)
  )
end

---@param reason string
---@param raised moonpost.Raised
---@return string cause Also what an operator reads as the group's name.
local function likeness(reason, raised)
  return raised.cause or text.utf8(pattern_of(reason)) .. (raised.kind and (" [%s]"):format(raised.kind) or "")
end

return likeness
