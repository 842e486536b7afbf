-- A large failed store: listing it, filtering it and replaying it.

local Growth = require "spec.bench.growth"
local support = require "spec.support"

return {
  summary = "Failure records listed, filtered and replayed, at a tenth of the count and at the whole",
  count = 100000,
  run = function(bench)
    Growth.tenfold(bench, { "list", "filter", "replay" }, function(size)
      local growth = Growth.new(bench)
      local app = growth.app
      growth:phase("send", { send = size })
      local worker = app:start("--log-level", "info", { env = { BENCH_FAIL = "all" } })
      support.eventually(function()
        return app:json("status", "--json").failed.failed == size
      end, "the work to end", 600)
      worker:stop()
      assert(#growth:measure("list", size, "failed", "list", "--json") == size)
      assert(#growth:measure("filter", size, "failed", "list", "--json", "--error", "wrong address") == size // 10)
      assert(growth:measure("replay", size, "failed", "replay", "--all", "--json").replayed == size)
      growth:phase("recover", { handle = size })
      assert(app:json("status", "--json").failed.success == size)
      return growth:result(size)
    end)
  end,
}
