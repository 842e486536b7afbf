-- Scratch folders and unique names.

local Child = require "moonpost.async.child"
local host = require "moonpost.host"
local native = require "moonpost.native"
local scope = require "spec.support.scope"

local scratch = {}

-- A name that no other spec or run uses on a shared server.
function scratch.name(prefix)
  return (prefix or "spec") .. native.hex(host.random(5))
end

function scratch.write(path, text)
  assert(host.files.make_folder(path:match "^(.*)/"))
  local file <close> = assert(io.open(path, "wb"))
  assert(file:write(text))
  return path
end

-- A file that does not exist yet reads as empty.
scratch.read = Child.output

-- A new folder that is removed with the current block. `files` maps paths in it to their texts.
function scratch.folder(files)
  local folder = assert(host.files.temporary_folder "moonpost-spec")
  scope.cleanup(function()
    assert(host.files.remove(folder))
  end)
  for path, text in pairs(files or {}) do
    scratch.write(folder .. "/" .. path, text)
  end
  return folder
end

return scratch
