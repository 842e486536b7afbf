-- A copy of one of the examples as an app, with its names made unique for the shared servers.

local App = require "spec.support.app"
local host = require "moonpost.host"
local scratch = require "spec.support.scratch"

-- Each of the `words` gets the app's unique name before it, wherever a string begins with it.
return function(name, words, env)
  local files = {}
  local function copy(path)
    local source = "examples/" .. name .. path
    if host.files.kind(source) == "folder" then
      for _, entry in ipairs(assert(host.files.list(source))) do
        copy(path .. "/" .. entry)
      end
    elseif path:find "%.lua$" or path:find "%.sql$" then
      local text = scratch.read(source)
      for _, word in ipairs(words) do
        text = text:gsub('"' .. word, '"$APP' .. word)
      end
      files[path] = text
    end
  end
  copy ""
  return App.new(files, env)
end
