-- Tells a story of this folder in headless Chromium, against real workers behind a load balancer. The story orders
-- what happens to the app and its servers meanwhile.

local support = require "spec.support"

local BROWSER_SECONDS = 240

-- Each of `orders` is a function of the folder that has the browser's downloads.
return function(story, app, workers, orders)
  local argv, folder = { "node", ("spec/e2e/dashboard/%s.mjs"):format(story) }, support.folder()
  for _, worker in ipairs(workers) do
    argv[#argv + 1] = worker:await "the dashboard is at (http://[^/]+)/"
  end
  local browser = support.start(argv, { env = { TOKEN = app.env.MOONPOST_ADMIN_TOKEN, DONE = folder } })
  for number = 1, math.huge do
    local order = browser:await(("order %d: ([^\n]+)\n"):format(number), BROWSER_SECONDS)
    if order ~= "end" then
      orders[order](folder)
    end
    support.write(folder .. "/" .. number, "")
    if order == "end" then
      return assert(browser:wait(BROWSER_SECONDS) == 0, "the browser did not end well")
    end
  end
end
