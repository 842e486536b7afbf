-- A shop whose worker has its HTTP side on, and a plain HTTP client to call it with.

local host = require "moonpost.host"
local json = require("moonpost.native").json
local peer = require "spec.host.peer"
local support = require "spec.support"

-- An order's `trouble` says how it fails. Those of the bank stop failing once mended.lua returns true.
local APP = [[
local moonpost, mended = require "moonpost", require "mended"
return require "extend" {
  name = "$APP",
  partitions = 2,
  limits = { body = 100000 },
  routes = { ["order.created"] = { exchange = "$APP" }, raw = { exchange = "$APP" } },
  consumers = {
    billing = {
      exchange = "$APP", bind = "order.created", retry = { "0s" },
      handler = function(msg)
        local trouble = msg.data.trouble
        msg:step("reserve", function() return { shelf = 7 } end)
        if trouble == "bank" then
          msg:step("pack", function() end)
        end
        if trouble == "bank" and not mended then
          error("the bank answered HTTP 503 for order " .. msg.id)
        elseif trouble == "wait" then
          msg:retry "7m"
        elseif trouble == "unsure" or trouble == "refund" then
          msg:step(trouble == "refund" and "refund" or "charge", function()
            moonpost.redis.call("INCR", "$APP:charges")
            error(require("moonpost.errors").new("timeout", "the bank did not answer", { uncertain = true }))
          end, { once = true })
        elseif trouble and trouble ~= "bank" then
          msg:reject(trouble)
        end
      end,
    },
    archive = { exchange = "$APP", bind = "raw", handler = function(msg) msg:reject "kept for a look" end },
  },
}
]]

local Shop = {}
Shop.__index = Shop

local admin = {}

-- Gives the status, the body (decoded if it is JSON) and the headers. `headers` are lines.
function admin.http(method, url, body, headers)
  local exchange <close>, await = peer.watch(function(id)
    return host.http.start(id, { method = method, url = url, body = body, headers = headers or {}, limit = 1 << 24 })
  end)
  await(function(_, arrivals)
    return arrivals > 0
  end)
  local status, list, bytes = assert(exchange:result())
  local named = {}
  for at = 1, #list, 2 do
    named[list[at]:lower()] = list[at + 1]
  end
  return status, named["content-type"] == "application/json" and json.decode(bytes, 300) or bytes, named
end

-- `extend` is the source of a module that gives a function from the app's table to the one that is to run.
function admin.app(env, extend)
  env = env or {}
  env.MOONPOST_ADMIN = env.MOONPOST_ADMIN == nil and "127.0.0.1:0" or env.MOONPOST_ADMIN
  extend = extend or "return function(app) return app end"
  return support.app({ ["app.lua"] = APP, ["mended.lua"] = "return false", ["extend.lua"] = extend }, env)
end

-- Returns once the worker listens, and, unless it is `unready`, works.
function admin.shop(env, unready, extend)
  local app = admin.app(env, extend)
  local worker = unready and app:spawn "run" or app:start()
  local token = app.env.MOONPOST_ADMIN_TOKEN
  local url = worker:await "the dashboard is at (http://[^/]+)/"
  return setmetatable(
    { app = app, worker = worker, url = url, login = token and "Authorization: Bearer " .. token or nil },
    Shop
  )
end

function Shop:call(method, path, body, headers)
  return admin.http(
    method,
    self.url .. path,
    type(body) == "table" and json.encode(body) or body,
    headers or { self.login }
  )
end

function Shop:get(path)
  local status, body = self:call("GET", path)
  return status == 200 and body or error(("GET %s gave %d: %s"):format(path, status, json.encode(body)), 2)
end

-- Sends the orders `prefix`1 to `prefix``count`.
function Shop:orders(prefix, count, trouble, ...)
  local lines = {}
  for number = 1, count do
    lines[number] = json.encode { id = prefix .. number, trouble = trouble }
  end
  local words = { "send", "order.created", "--id-field", "id", ... }
  words[#words + 1] = { input = table.concat(lines, "\n") }
  self.app:ok(table.unpack(words))
end

function Shop:await_failures(count, status)
  support.eventually(function()
    return self:get("/api/overview").failed[status or "failed"] == count
  end, ("%d records of status %s"):format(count, status or "failed"))
end

-- Runs a job to its end.
function Shop:job(order)
  local status, job = self:call("POST", "/api/jobs", order)
  assert(status == 202, json.encode(job))
  return support.eventually(function()
    job = self:get("/api/jobs/" .. job.id)
    return job.state ~= "running" and job
  end, "the job to end")
end

return admin
