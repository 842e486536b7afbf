-- The app that runs under faults. A commit adds one to the message's own byte of a Redis string, by a staged write.

local journal = require "journal"
local mix = require "mix"
local moonpost = require "moonpost"
local settings = require "settings"

local function work(msg)
  local number = msg.data.number
  if mix.retried(number) and msg.attempt == 1 then
    error "as planned"
  end
  journal("runs", string.pack("I4", number))
  if mix.rejected(number) then
    return msg:reject "as planned"
  elseif mix.stepped(number) then
    msg:step("wait", function()
      moonpost.sleep "20ms"
    end)
  end
  if not settings.cluster then
    msg:write("BITFIELD", "$APP:commits", "OVERFLOW", "SAT", "INCRBY", "u8", "#" .. number, 1)
  end
  -- Each run stages its send under a new id, so two ids for one number mean two commits.
  if settings.cluster or mix.followed(number) then
    msg:send("follow", { number = number })
  end
end

local function witness(msg)
  journal("follows", string.pack("I4c36", msg.data.number, msg.id))
end

return {
  name = "$APP",
  partitions = settings.partitions,
  retry_in = settings.retry_in,
  routes = {
    job = { exchange = "$APP" },
    ["job.checked"] = { exchange = "$APP", delivery = "check", check_after = { "20s", "1m", "5m" } },
    follow = { exchange = "$APP" },
  },
  consumers = {
    work = {
      exchange = "$APP",
      bind = "job.#",
      retry = { "100ms" },
      concurrency = 128,
      lease = settings.lease,
      handler = work,
    },
    witness = { exchange = "$APP", bind = "follow", concurrency = 128, lease = settings.lease, handler = witness },
  },
}
