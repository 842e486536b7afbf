-- The work with keys that runs beside the numbered messages: each key's sender counts up, and sends each count with
-- its key and debounced. One consumer is ordered, and another has limits for all counts together.

local insist = require "insist"
local journal = require "journal"
local moonpost = require "moonpost"
local settings = require "settings"

local keyed = {}

local KEYS, BURST = 4, 5

local function history(msg)
  assert(msg.data.count % 10 ~= 1 or msg.attempt > 1, "as planned")
  msg:write("RPUSH", "$APP:history:" .. msg.key, msg.data.count)
end

local function export()
  local began = moonpost.time()
  moonpost.sleep "10ms"
  journal("exports", string.pack("dd", began, moonpost.time()))
end

local function edit(msgs)
  for _, msg in ipairs(msgs) do
    msg:write("SADD", "$APP:edits", msg.data.key .. " " .. msg.data.count)
  end
end

function keyed.add_to(app)
  local function tenant()
    return "all"
  end
  local limits = { concurrency = 2, rate = { limit = 50, per = "1s" } }
  app.routes.event, app.routes.edit = { exchange = "$APP" }, { exchange = "$APP" }
  for name, keys in pairs {
    history = { bind = "event", ordered = true, retry = { "50ms" }, handler = history },
    export = { bind = "event", key = tenant, per_key = limits, handler = export },
    edit = { bind = "edit", batch = { size = 10, wait = "50ms" }, handler = edit },
  } do
    keys.exchange, keys.lease, app.consumers[name] = "$APP", settings.lease, keys
  end
end

-- Goes on from where the last sender was. Once the file `last` has text, each key ends with its burst, and says so.
function keyed.send(read)
  local counts, entries = {}, read "counts"
  for at = 1, #entries, 8 do
    local key, count = string.unpack("I4I4", entries, at)
    counts[key] = count
  end
  for key = 1, KEYS do
    moonpost.spawn(function()
      local count = counts[key] or 0
      while count % BURST > 0 or read "last" == "" do
        count = count + 1
        local data, burst = { key = key, count = count }, ("%d %d"):format(key, (count - 1) // BURST)
        insist("event", data, { key = key, id = ("%d-%d"):format(key, count) })
        insist("edit", data, { debounce = { key = burst, wait = "300ms" } })
        journal("counts", string.pack("I4I4", key, count))
        moonpost.sleep "100ms"
      end
      journal("ended", string.pack("I4", key))
    end)
  end
end

return keyed
