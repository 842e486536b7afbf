-- Makes arbitrary bytes safe to show, and finds the word that someone meant.

local text = {}

---@param subject string
---@param prefix string
---@return boolean
function text.starts(subject, prefix)
  return subject:sub(1, #prefix) == prefix
end

---@param digits string Hex.
---@return string bytes
function text.unhex(digits)
  return (digits:gsub("%x%x", function(pair)
    return string.char(tonumber(pair, 16))
  end))
end

---@param byte string
---@return string
local function escape(byte)
  return ("\\x%02X"):format(byte:byte())
end

---Spells each byte that is not UTF-8 as `\xNN`.
---@param bytes string
---@return string
function text.utf8(bytes)
  if utf8.len(bytes) then
    return bytes
  end
  local parts, from = {}, 1
  while true do
    local _, bad = utf8.len(bytes, from)
    if not bad then
      return table.concat(parts) .. bytes:sub(from)
    end
    parts[#parts + 1] = bytes:sub(from, bad - 1) .. escape(bytes:sub(bad, bad))
    from = bad + 1
  end
end

---Valid UTF-8 from at most `limit` bytes, with a note if more were cut.
---@param bytes string
---@param limit integer
---@return string
function text.clip(bytes, limit)
  if #bytes <= limit then
    return text.utf8(bytes)
  end
  local kept = bytes:sub(1, limit):gsub("[\xC2-\xF4][\x80-\xBF]?[\x80-\xBF]?$", "")
  return ("%s... (cut from %d bytes)"):format(text.utf8(kept), #bytes)
end

local NAMED = { ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t" }

---One line that cannot steer a terminal.
---@param bytes string
---@return string
function text.line(bytes)
  local line = text.utf8(bytes):gsub("%c", function(byte)
    return NAMED[byte] or escape(byte)
  end)
  return (line:gsub("\xC2([\x80-\x9F])", escape))
end

---A value with all its texts made valid UTF-8, so that it can be written as JSON.
---@param value any
---@return any
function text.printable(value)
  if type(value) == "string" then
    return text.utf8(value)
  elseif type(value) == "number" and (value ~= value or math.abs(value) == math.huge) then
    return tostring(value)
  elseif type(value) ~= "table" then
    return value
  end
  local copy = setmetatable({}, getmetatable(value))
  for key, inner in pairs(value) do
    local odd = type(key) == "string" and (not utf8.len(key) or key:find("\0", 1, true))
    copy[odd and text.utf8(key):gsub("%z", "\\x00") or key] = text.printable(inner)
  end
  return copy
end

---A value as an error message quotes it.
---@param value any
---@return string
function text.quote(value)
  local kind = type(value)
  if kind == "string" then
    return '"' .. text.line(text.clip(value, 80)) .. '"'
  end
  return (kind == "number" or kind == "boolean" or kind == "nil") and tostring(value) or "a " .. kind
end

---@param spaced string
---@return string[] words
function text.words(spaced)
  local words, first, last = {}, spaced:find "[^ ]+"
  while first and last do
    words[#words + 1] = spaced:sub(first, last)
    first, last = spaced:find("[^ ]+", last + 1)
  end
  return words
end

---@generic K
---@param map table<K, any>
---@return K[] keys Sorted by their text.
function text.keys(map)
  local keys, mixed = {}, false
  for key in pairs(map) do
    keys[#keys + 1], mixed = key, mixed or type(key) ~= "string"
  end
  table.sort(keys, mixed and function(a, b)
    return tostring(a) < tostring(b)
  end or nil)
  return keys
end

---@param a string
---@param b string
---@return integer edits
local function distance(a, b)
  local row = {}
  for j = 0, #b do
    row[j] = j
  end
  for i = 1, #a do
    local diagonal = row[0]
    row[0] = i
    for j = 1, #b do
      local replace = diagonal + (a:byte(i) == b:byte(j) and 0 or 1)
      diagonal, row[j] = row[j], math.min(replace, row[j] + 1, row[j - 1] + 1)
    end
  end
  return row[#b]
end

---Advice for a word that is not a key of `known`: the nearest one, or else the choices.
---@param word any
---@param known table<string, any>
---@return string
function text.suggest(word, known)
  local names, typed = text.keys(known), tostring(word):sub(1, 100):lower()
  local best, least = nil, #typed // 2 + 1
  for _, name in ipairs(names) do
    local edits = distance(typed, name:lower())
    if edits < least then
      best, least = name, edits
    end
  end
  if best then
    return ('did you mean "%s"?'):format(best)
  end
  return names[1] and "try one of: " .. table.concat(names, ", ", 1, math.min(#names, 25)) or "there are none"
end

return text
