-- A release names the code of one load, so that it is the same on every worker that has the same files.

local native = require "moonpost.native"
local text = require "moonpost.text"

local DIGEST_BYTES = 4

local release = {}

---A checkout with other line ends, or with a byte order mark, is the same code.
---@param source string
---@return string
function release.digest(source)
  return native.digest((source:gsub("^\xEF\xBB\xBF", ""):gsub("\r\n", "\n")))
end

---@param digests table<string, string> Of the files, by their paths within the app's folder.
---@param label? string
---@return string name Such as "3fa9c2d1", or "v1.4+3fa9c2d1" with a label.
function release.name(digests, label)
  local parts = {}
  for index, file in ipairs(text.keys(digests)) do
    parts[index] = string.pack("s2", file) .. digests[file]
  end
  return (label and label .. "+" or "") .. native.hex(native.digest(table.concat(parts)):sub(1, DIGEST_BYTES))
end

---@param generation moonpost.Generation
---@return string? file The first that is no longer what the generation loaded.
function release.changed_file(generation)
  for _, name in ipairs(text.keys(generation.digests)) do
    local file <close> = io.open(generation.folder .. "/" .. name, "rb")
    local source = file and file:read "a"
    if not source or release.digest(source) ~= generation.digests[name] then
      return name
    end
  end
end

return release
