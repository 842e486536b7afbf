-- The shop with a workflow as its consumer "work": it awaits the routes "paid" and "cancelled", by order.

local shop = require "spec.kit.shop"

local saga = {}

local function by_order(event)
  return event.data.order
end

-- `consumer` and `more` are as for `shop.app`. `item` handles the route "item".
function saga.app(handler, consumer, more, item)
  local app = shop.app(handler, consumer, more)
  app.consumers.work.awaits = {}
  for _, event in ipairs { "paid", "cancelled" } do
    app.routes[event] = { exchange = "payments" }
    app.consumers.work.awaits[event] = { exchange = "payments", bind = event, key = by_order }
  end
  app.routes.item = { exchange = "items" }
  app.consumers.item = item and { exchange = "items", bind = "item", retry = { "5s" }, handler = item }
  return app
end

function saga.start(...)
  return shop.launch { app = saga.app(...) }
end

function saga.order(t, id, options)
  options = options or {}
  options.id = id
  t:send("order", { order = id }, options)
  t:drain()
end

function saga.status(t, id)
  return t:outcome("work", id).status
end

function saga.log(t)
  return table.concat(t.redis:call("LRANGE", "log", 0, -1), " ")
end

-- The keys that only an unfinished workflow or a kept event may have.
function saga.leftovers(t)
  local found = {}
  for _, key in ipairs(t.redis:call("KEYS", "*")) do
    for kind in ("waiting waiters events items gathered notes claims lines: outbox"):gmatch "%S+" do
      found[#found + 1] = key:find("}:" .. kind) and key or nil
    end
  end
  return found
end

return saga
