-- Writes a mail's header lines in ASCII, so that no value can become another header. libcurl leaves this to its caller.

local errors = require "moonpost.errors"
local native = require "moonpost.native"
local text = require "moonpost.text"

local WIDTH, LONGEST_WORD, LONGEST_ADDRESS, LONGEST_VALUE = 78, 900, 254, 16000
-- An encoded word of this many bytes fits on a line of 76 columns after "Reply-To: ".
local WORD_BYTES = 39
local ENCODED_WIDTH, LONGEST_LINE = 76, 998
-- These hold URLs, ids or addresses in angle brackets, where an encoded word would not be decoded.
local BRACKETED = " references in-reply-to sender resent-from resent-to disposition-notification-to archived-at "
local ATOM = "[%w!#$%%&'*+/=?^_`{|}~.\128-\255-]"

---@class moonpost.ParsedMailbox
---@field name? string
---@field address string

local header = {}

---@param place string
---@param value string
---@return string line Each run of control characters is one space.
local function one_line(place, value)
  if #value > LONGEST_VALUE then
    errors.raise("limit", "mail: %s is longer than the limit of %d bytes", place, LONGEST_VALUE)
  elseif not utf8.len(value) then
    errors.raise("invalid", "mail: %s is not UTF-8: %s", place, text.quote(value))
  end
  return (value:gsub("%c+", " "))
end

---Cuts text between characters.
---@param value string
---@param bytes integer At most so many in a piece.
---@return string[]
local function pieces(value, bytes)
  local list, from = {}, 1
  while from <= #value do
    local stop = utf8.offset(value, 0, math.min(from + bytes, #value + 1))
    list[#list + 1], from = value:sub(from, stop - 1), stop
  end
  return list
end

---RFC 2047's encoded words, one to a line.
---@param value string
---@param indent? integer The columns before the first word.
---@return string
local function encoded(value, indent)
  local fitting = (ENCODED_WIDTH - (indent or 0) - #"=?UTF-8?B??=") // 4 * 3
  local words = pieces(value, math.max(6, math.min(WORD_BYTES, fitting)))
  for index, piece in ipairs(words) do
    words[index] = "=?UTF-8?B?" .. native.base64(piece) .. "?="
  end
  return table.concat(words, "\r\n ")
end

---@param value string
---@return boolean
local function plain(value)
  return not (value:find "[\128-\255]" or value:find("=?", 1, true))
end

---@param value string
---@return string
local function quoted(value)
  return '"' .. value:gsub('["\\]', "\\%0") .. '"'
end

---A header of free text.
---@param name string
---@param value string
---@return string
function header.text(name, value)
  value = one_line(name, value)
  local lines, line = {}, name .. ":"
  for word in (" " .. value):gmatch " +[^ ]+" do
    if #word > LONGEST_WORD or not plain(word) then
      return name .. ": " .. encoded(value, #name + 2)
    elseif #line + #word > WIDTH and #line > #name + 1 then
      lines[#lines + 1], line = line, ""
    end
    line = line .. word
  end
  lines[#lines + 1] = line
  return table.concat(lines, "\r\n")
end

---A header of the caller's own. What it has in angle brackets is never encoded, if it is of a kind that has them.
---@param name string
---@param value string
---@return string
function header.custom(name, value)
  if not (name:lower():find "^list%-" or BRACKETED:find(" " .. name:lower() .. " ", 1, true)) then
    return header.text(name, value)
  end
  local items = {}
  for words, bracketed, comma in one_line(name, value):gmatch " *([^<]*)(<?[^>]*>?)(,?)" do
    words = words:match "^.*%S"
    if words then
      items[#items + 1] = plain(words) and #words <= LONGEST_WORD and words or encoded(words, #name + 2)
    end
    -- RFC 2369 has readers ignore the white space of a fold inside the brackets.
    local url = bracketed:gsub("[\128-\255]+", native.url_encode) .. comma
    items[#items + 1] = url ~= "" and table.concat(pieces(url, LONGEST_LINE - #name - 2), "\r\n ") or nil
  end
  return name .. ": " .. table.concat(items, "\r\n ")
end

---One string is always one address, so that a user's comma cannot add a recipient.
---@param place string
---@param value any
---@return moonpost.ParsedMailbox?
---@return string? reason
function header.mailbox(place, value)
  local name, address
  if type(value) == "table" then
    name, address = value.name, value.address
  elseif type(value) == "string" and #value <= 1000 then
    value = value:match "^%s*(.*%S)" or ""
    name, address = value:match "^([^<>%c]-) *<([^<>]*)>$"
    local inner = name and name:match '^"(.*)"$'
    name, address = inner and inner:gsub("\\(.)", "%1") or name, address or value
  end
  local valid = type(address) == "string" and #address <= LONGEST_ADDRESS and utf8.len(address)
  local user, domain = (valid and address or ""):match("^(" .. ATOM .. "+)@([%w_.\128-\255-]+)$")
  if domain and domain:find "[\128-\255]" then
    domain = (native.ascii_host(domain) or ""):match "^[%w_.-]+$"
  end
  if not domain or (name and type(name) ~= "string") then
    local advice = 'try "Ann <ann@example.org>", or a list for several'
    return nil, ("mail: %s: %s is not an address (%s)"):format(place, text.quote(address or value), advice)
  end
  return { name = name and name ~= "" and one_line(place, name) or nil, address = user .. "@" .. domain }
end

---@param name string
---@param mailboxes moonpost.ParsedMailbox[]
---@return string
function header.mailboxes(name, mailboxes)
  local list = {}
  for index, mailbox in ipairs(mailboxes) do
    local shown = mailbox.name
    if shown then
      shown = plain(shown) and #shown < LONGEST_WORD / 2 and quoted(shown) .. " " or encoded(shown) .. "\r\n "
    end
    list[index] = shown and shown .. "<" .. mailbox.address .. ">" or mailbox.address
  end
  return name .. ": " .. table.concat(list, ",\r\n ")
end

---The `name` of a Content-Type, for the mail programs that do not read RFC 2231's `filename`. They expect encoded words.
---@param filename string
---@return string parameter
function header.type_name(filename)
  filename = one_line("an attachment's filename", filename)
  return "name=" .. (plain(filename) and #filename <= 60 and quoted(filename) or '"' .. encoded(filename) .. '"')
end

---A name that is long or not ASCII is written as RFC 2231 says.
---@param disposition "attachment"|"inline"
---@param filename string
---@return string
function header.disposition(disposition, filename)
  filename = one_line("an attachment's filename", filename)
  local lines = { "Content-Disposition: " .. disposition }
  if plain(filename) and #filename <= 60 then
    lines[2] = "filename=" .. quoted(filename)
  else
    for index, piece in ipairs(pieces(filename, 18)) do
      lines[index + 1] = ("filename*%d*=%s%s"):format(
        index - 1,
        index == 1 and "UTF-8''" or "",
        native.url_encode(piece)
      )
    end
  end
  return table.concat(lines, ";\r\n ")
end

return header
