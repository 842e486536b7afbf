-- Watches an app's folder, and calls back once its files have been saved.

local Condition = require "moonpost.async.condition"

-- An editor's save can be several writes and a rename, and "save all" several files.
local QUIET_SECONDS, MOST_FOLDERS = 0.05, 2000
local SKIPPED = { node_modules = true, build = true }

local watcher = {}

---Folders are watched, not files, so that a save by rename is seen like any other.
---@param loop moonpost.Loop
---@param root string
---@param wanted fun(path: string): boolean Whether a file is one of the app's.
---@param on_save fun() Runs in a task; saves made meanwhile cause another call.
---@return string? trouble Why some folder is not watched.
function watcher.start(loop, root, wanted, on_save)
  local files, stirred, saved, folders = loop.host.files, Condition.new(), false, 0
  local watch ---@type moonpost.FileWatch
  local trouble

  local function add(folder)
    folders = folders + 1
    local watched, reason = false, ("there are more than %d folders"):format(MOST_FOLDERS) ---@type boolean?, string?
    if folders <= MOST_FOLDERS then
      watched, reason = watch:add(folder)
    end
    trouble = trouble or reason
    for _, name in ipairs(watched and files.list(folder) or {}) do
      if not (name:find "^%." or SKIPPED[name]) and files.kind(folder .. "/" .. name) == "folder" then
        add(folder .. "/" .. name)
      end
    end
  end

  watch = files.watch(loop:watch(function()
    for path in watch.next, watch do
      local name = path:match "[^/]*$"
      local visible = not (name:find "^[.#]" or SKIPPED[name])
      if visible and files.kind(path) == "folder" then
        add(path)
      end
      if visible and (wanted(path) or files.kind(path) == "folder") then
        saved = true
        stirred:notify()
      end
    end
  end))
  add(root)

  loop:spawn(function()
    while true do
      if not saved then
        stirred:wait()
      end
      repeat
        local again = stirred:wait(QUIET_SECONDS)
      until not again
      saved = false
      on_save()
    end
  end)
  return trouble
end

return watcher
