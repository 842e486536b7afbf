-- A small app that shows what happened to each message. It allows one attempt, so any that is charged is a failure.
--
-- A message's data steers its handler: `hold` waits until the spec calls `let_go` with that name, `ask` then calls
-- Redis, `die` kills the worker, `reject` rejects, and `nap` sleeps. A worker with HASTY set holds nothing.

local support = require "spec.support"

local SOURCE = [[
  local moonpost = require "moonpost"
  return {
    name = "$APP",
    routes = { job = { exchange = "$APP", retry = {} } },
    consumers = {
      work = {
        exchange = "$APP", bind = "job", retry = {}, timeout = "2m", %s
        handler = function(msg)
          assert(io.open("runs", "a")):write(msg.id, "\n"):close()
          while msg.data.hold and not os.rename(msg.data.hold, msg.data.hold) and not os.getenv "HASTY" do
            moonpost.sleep "10ms"
          end
          if msg.data.ask then moonpost.redis.call("SET", "$APP:asked", msg.id) end
          if msg.data.die then moonpost.sleep "20ms"; os.execute "kill -9 $PPID" end
          if msg.data.reject then msg:reject "as planned" end
          if msg.data.nap then moonpost.sleep(msg.data.nap) end
          msg:write("HINCRBY", "$APP:commits", msg.id, 1)
        end,
      },
    },
    %s
  }
]]

local Probe = {}
Probe.__index = Probe

-- Options: `amqp` and `redis`, the URLs of the servers themselves; `consumer` and `app`, more fields for app.lua.
function Probe.new(options)
  options = options or {}
  local env = { MOONPOST_AMQP_URL = options.amqp, MOONPOST_REDIS_URL = options.redis }
  local app = support.app(SOURCE:format(options.consumer or "", options.app or ""), env)
  return setmetatable({ app = app, name = app.name, queue = app.name .. ".work", options = options }, Probe)
end

function Probe:start(env)
  return self.app:start { env = env }
end

function Probe:broker()
  self.client = self.client or support.amqp(self.options.amqp)
  return self.client
end

-- Publishes as a foreign producer, which needs no Redis.
function Probe:publish(id, body)
  assert(self:broker():publish(self.name, "job", body or "{}", { message_id = id, delivery_mode = 2 }))
end

function Probe:let_go(name)
  self.app:write(name, "")
end

function Probe:runs(id)
  local count = 0
  for line in self.app:read("runs"):gmatch "[^\n]+" do
    count = count + ((line == id or not id) and 1 or 0)
  end
  return count
end

function Probe:await_runs(count, id)
  support.eventually(function()
    assert(self:runs(id) >= count, self:runs(id) .. " so far")
  end, count .. " runs")
end

-- How often each id was committed.
function Probe:commits()
  local fields, commits = support.redis(self.options.redis)("HGETALL", self.name .. ":commits"), {}
  for at = 1, #fields, 2 do
    commits[fields[at]] = tonumber(fields[at + 1])
  end
  return commits
end

-- Waits until exactly these ids are committed, once each.
function Probe:await_commits(...)
  local expected = {}
  for _, id in ipairs { ... } do
    expected[tostring(id)] = 1
  end
  support.eventually(function()
    require("luassert").same(expected, self:commits())
  end, "the commits")
end

-- Waits until this many messages are ready in the queue. Those that a worker holds unacked do not count.
function Probe:await_ready(count)
  support.eventually(function()
    return self:broker():depth(self.queue) == count
  end, count .. " ready messages")
end

function Probe:failures()
  return self.app:json("failed", "list", "--json")
end

-- Stops a worker once its work has ended, and shows that nothing failed.
function Probe:finish(worker)
  support.eventually(function()
    local status = self.app:json("status", "--json")
    return status.consumers[1].ready + status.consumers[1].running + status.outbox.records + status.failed.queued == 0
  end, "the work to end")
  assert(worker:stop() == 0, "the worker did not stop cleanly")
  assert(#self:failures() == 0, "a message failed")
end

return Probe.new
