-- The app that runs under faults. A commit adds one to the message's own byte of a Redis string, by a staged write.

local journal = require "journal"
local mix = require "mix"
local moonpost = require "moonpost"
local settings = require "settings"

local function exists(name)
  local file <close> = io.open(name)
  return file ~= nil
end

local function work(msg)
  local number = msg.data.number
  if (mix.retried(number) or msg.routing_key == "slow") and msg.attempt == 1 then
    error "as planned"
  end
  journal("runs", string.pack("I4", number))
  if mix.rejected(number) then
    return msg:reject "as planned"
  elseif mix.stepped(number) or (settings.harsh and mix.anonymous(number)) then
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

local app = {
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
if settings.keys then
  require("keyed").add_to(app)
  require("orders").add_to(app)
end
if not settings.harsh then
  return app
end

local function guarded(msg)
  if exists "broken" then
    error "its dependency is broken"
  end
  return work(msg)
end

local function neighbour(msg)
  local hoard = {}
  while msg.data.act == "spin" or msg.data.act == "greed" do
    hoard[#hoard + 1] = msg.data.act == "greed" and ("x"):rep(1 << 20) or nil
    if #hoard % 16 == 15 then
      moonpost.sleep "10ms"
    end
  end
  journal("operated", string.pack("I4", msg.data.number))
  return msg:reject "as planned"
end

local function add(name, handler, keys)
  app.routes[name], app.consumers[name] = { exchange = "$APP" }, keys
  keys.exchange, keys.bind, keys.lease, keys.handler = "$APP", name, settings.lease, handler
end

-- Several handlers may fail before the breaker opens, and those attempts count.
add("guarded", guarded, {
  retry = { "100ms", "100ms", "100ms", "100ms", "100ms", "100ms", "100ms", "100ms" },
  retry_in = "ledger",
  rate = { limit = 100, per = "100ms" },
  breaker = { failures = 3, cooldown = "200ms" },
})
add("slow", work, { retry = { "12s" } })
add("neighbour", neighbour, { retry = {}, concurrency = 2 })
app.limits = { cpu = "300ms", memory = "64MiB" }
if exists "next_version" then
  app.consumers.work.queue, app.consumers.work.bind = "$APP.work-next", { "job", "job.checked" }
end
return app
