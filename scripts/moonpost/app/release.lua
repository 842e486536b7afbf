-- A release names the code of one load, so that it is the same on every worker that has the same files.

local native = require "moonpost.native"
local text = require "moonpost.text"

local DIGEST_BYTES = 4

---All that it takes to load a release again, whatever has become of its files.
---@class moonpost.Code
---@field release string
---@field app string|table The path of app.lua, or what it would return.
---@field sources table<string, string> The files, by their paths within the app's folder.

local release = {}

---A checkout with other line ends, or with a byte order mark, is the same code.
---@param source string
---@return string
local function plain(source)
  source = text.starts(source, "\xEF\xBB\xBF") and source:sub(4) or source
  return source:find("\r", 1, true) and source:gsub("\r\n", "\n") or source
end

---@param host moonpost.Host
---@param app string|table One that a spec gives as a table has no files, so each such table is a release of its own.
---@param sources table<string, string>
---@param label? string
---@return string name Such as "3fa9c2d1", or "v1.4+3fa9c2d1" with a label.
function release.name(host, app, sources, label)
  local parts = {}
  for index, file in ipairs(text.keys(sources)) do
    parts[index] = string.pack("s2", file) .. native.digest(plain(sources[file]))
  end
  if type(app) == "table" and host.number_of then
    parts[1] = tostring(host.number_of(app))
  end
  return (label and label .. "+" or "") .. native.hex(native.digest(table.concat(parts)):sub(1, DIGEST_BYTES))
end

---@param generation moonpost.Generation
---@return string? file The first that is no longer what the generation has loaded.
function release.changed_file(generation)
  for _, name in ipairs(text.keys(generation.sources)) do
    local file <close> = io.open(generation.folder .. "/" .. name, "rb")
    local source = file and file:read "a"
    if not source or plain(source) ~= plain(generation.sources[name]) then
      return name
    end
  end
end

return release
