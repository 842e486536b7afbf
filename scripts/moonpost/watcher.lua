-- Watches an app's folder, and calls back once its Lua files have been saved.

local Signal = require "moonpost.signal"

-- An editor's save can be several writes and a rename, and "save all" several files.
local QUIET_SECONDS, MOST_FOLDERS = 0.05, 2000
local SKIPPED = { node_modules = true, build = true }

local watcher = {}

---Folders are watched, not files, so that a save by rename is seen like any other.
---@param loop moonpost.Loop
---@param root string
---@param on_save fun(paths: table<string, true>) Runs in a task; saves made meanwhile cause another call.
function watcher.start(loop, root, on_save)
  local files, stirred, saved, folders = loop.host.files, Signal.new(), {}, 0
  local watch ---@type moonpost.FileWatch

  local function add(folder)
    folders = folders + 1
    for _, name in ipairs(folders <= MOST_FOLDERS and watch:add(folder) and files.list(folder) or {}) do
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
      if visible and (name:find "%.lua$" or files.kind(path) == "folder") then
        saved[path] = true
        stirred:notify()
      end
    end
  end))
  add(root)

  loop:spawn(function()
    while true do
      if not next(saved) then
        stirred:wait()
      end
      repeat
        local again = stirred:wait(QUIET_SECONDS)
      until not again
      local paths = saved
      saved = {}
      on_save(paths)
    end
  end)
end

return watcher
