-- Whether slow HTTP calls and a stalled SMTP server hold up the loop.

local outside = require "spec.support.outside"
local support = require "spec.support"

local function run(bench)
  local function contestant(name, tls, count)
    local function measure()
      local web, smtp = outside.http(tls), outside.smtp()
      local app = bench:app({ ["app.lua"] = 'return { name = "$APP" }' }, {
        MOONPOST_SMTP_URL = smtp.url,
        MOONPOST_HTTP_CA = support.certificates().ca,
      })
      local script = app:write("effects.lua", support.read "spec/bench/app/effects.lua")
      local result = bench:measure(app:command("exec", script, web.url, count))
      assert(count == 0 or smtp:last(), "no mail reached the SMTP server")
      return {
        p99 = 1000 * bench.percentile(result.delays, 0.99),
        worst = 1000 * bench.percentile(result.delays, 1),
        own = 1000 * bench.percentile(result.own, 1),
      }
    end
    return { name = name, run = measure }
  end
  local contestants = {
    contestant("No calls", nil, 0),
    contestant("HTTP and stalled SMTP", nil, bench.count),
    contestant("HTTPS and stalled SMTP", "server", bench.count),
  }
  local medians = bench:interleave(contestants)
  local rows = { { "Beside the timer", "99th percentile ms", "Worst ms", "Worst ms, less waits for a core" } }
  for index, each in ipairs(contestants) do
    local figures = medians[each.name]
    rows[index + 1] =
      { each.name, ("%.1f"):format(figures.p99), ("%.1f"):format(figures.worst), ("%.1f"):format(figures.own) }
    if index > 1 then
      bench:target("Worst delay, " .. each.name, "%.1f ms", figures.worst, { at_most = 20 })
    end
  end
  bench:table(rows)
end

return { summary = "A timer's delay beside concurrent slow HTTP calls and stalled mails", count = 500, run = run }
