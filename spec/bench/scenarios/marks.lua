-- Messages on top of many done marks, and then the marks' end.

local Growth = require "spec.bench.growth"
local host = require "moonpost.host"
local support = require "spec.support"
local task = require "moonpost.async.task"

local MESSAGES = 100000

-- Ends every slice now, and returns the longest that Redis takes over a PING until their memory is free.
local function expire(bench, app)
  local redis, longest = support.redis(bench.redis.url), 0
  local function used()
    return tonumber(redis("INFO", "memory"):match "used_memory:(%d+)")
  end
  app:start("--roles", "scanner", "--log-level", "info")
  local before, slices = used(), ("{%s:0}:slices"):format(app.name)
  for _, slice in ipairs(redis("ZRANGE", slices, 0, -1)) do
    redis("ZADD", slices, 0, slice)
  end
  local deadline = host.now() + 120
  repeat
    local asked = host.now()
    local left = used()
    longest = math.max(longest, host.now() - asked)
    assert(host.now() < deadline, "the done marks were not freed")
    task.sleep(0.001)
  until left < math.max(before / 10, 4e6)
  return longest
end

-- Writing the marks makes Redis rewrite its append-only file, which the messages after them should not pay for.
local function await_rewrite(bench)
  local redis = support.redis(bench.redis.url)
  local function idle()
    support.eventually(function()
      return redis("INFO", "persistence"):find "aof_rewrite_in_progress:0"
    end, "the rewrite's end")
  end
  idle()
  redis "BGREWRITEAOF"
  idle()
end

return {
  summary = "100,000 messages on top of done marks, at a tenth of the count and at the whole, and the marks' expiry",
  count = 5000000,
  run = function(bench)
    local large = Growth.tenfold(bench, { "send and consume" }, function(size)
      local growth = Growth.new(bench)
      growth.app:ok("exec", "marks.lua", size, { timeout = 600 })
      await_rewrite(bench)
      local marks = growth:committed()
      growth:phase("send and consume", { send = MESSAGES, handle = MESSAGES })
      growth.figures.stall = 1000 * expire(bench, growth.app)
      return growth:result(marks + MESSAGES)
    end)
    bench:target("Redis's longest answer while the marks expire", "%.1f ms", large.stall, { at_most = 20 })
  end,
}
