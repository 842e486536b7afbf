-- Exports reports for many tenants, so that a large tenant's backlog delays no other.

local moonpost = require "moonpost"

return {
  name = "exports",
  routes = {
    ["export.requested"] = { exchange = "exports" },
  },
  consumers = {
    export = {
      exchange = "exports",
      bind = "export.requested",
      key = function(msg)
        return msg.data.tenant
      end,
      -- For each tenant, across all workers. Waiting on these costs no attempts.
      per_key = { concurrency = 2, rate = { limit = 60, per = "1m" } },
      concurrency = 8,
      handler = function(msg)
        if moonpost.redis.call("SISMEMBER", "exports:suspended", msg.key) == 1 then
          return msg:defer("1m", "the tenant is suspended")
        end
        moonpost.sleep "1s" -- The export itself.
        msg:write("HINCRBY", "exports:done", msg.key, 1)
        moonpost.log.info("exported", { tenant = msg.key, report = msg.data.report })
      end,
    },
  },
}
