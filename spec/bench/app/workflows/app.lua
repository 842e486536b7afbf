-- The app of the `workflows` scenario. A script that wants to hear of a handler's end sets `moonpost.state.ended`.

local moonpost = require "moonpost"

local function ended(msg)
  if moonpost.state.ended then
    moonpost.state.ended(msg)
  end
end

local function nothing() end

local function order(msg)
  msg:step("reserve", nothing, { undo = nothing })
  msg:wait("payment", { event = "paid", key = msg.data.n, timeout = "1d" })
  if msg.data.ships then
    msg:step("ship", nothing)
  end
  ended(msg)
end

local function fan(msg)
  local items = {}
  for n = 1, msg.data.n do
    items[n] = { n = n }
  end
  local gathered = msg:gather("all", "item", items)
  assert(gathered.done == #items and gathered.results[#items] == #items)
  ended(msg)
end

local function item(msg)
  msg:reply(msg.data.n)
end

local app = { name = "$APP", routes = { paid = { exchange = "$APP" } }, consumers = {} }
for name, handler in pairs { plain = ended, order = order, fan = fan, item = item } do
  app.routes[name] = { exchange = "$APP" }
  app.consumers[name] = { exchange = "$APP", bind = name, concurrency = 1000, timeout = "5m", handler = handler }
end
app.consumers.order.awaits = {
  paid = {
    exchange = "$APP",
    bind = "paid",
    key = function(event)
      return event.data.n
    end,
  },
}
return app
