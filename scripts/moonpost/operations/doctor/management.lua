-- Asks RabbitMQ's management API about one vhost. It only reads, and each call raises if it fails.

local errors = require "moonpost.errors"
local http = require "moonpost.clients.http"
local native = require "moonpost.native"
local request = require "moonpost.clients.http_request"

local TIMEOUT, PAGE_SIZE = "10s", 500

---@class moonpost.Management
---@field private scope moonpost.Scope
---@field private url string
---@field private vhost string
---@field private auth? { user: string, password: string }
local Management = {}
Management.__index = Management

---@param scope moonpost.Scope
---@param url string
---@param endpoint moonpost.Endpoint Gives the vhost, and the login if the URL has none.
---@return moonpost.Management
function Management.new(scope, url, endpoint)
  local auth = not (native.parse_url(url) or {}).user and { user = endpoint.user, password = endpoint.password } or nil
  url = url:gsub("/+$", ""):gsub("/api$", "")
  return setmetatable({ scope = scope, url = url, vhost = native.url_encode(endpoint.vhost), auth = auth }, Management)
end

---@private
---@param path string
---@param query? table
---@return table
function Management:get(path, query)
  local options = { query = query, auth = self.auth, timeout = TIMEOUT, redirects = 0 }
  local data = errors.check(http.call(self.scope, request.new(options, "GET", self.url .. "/api/" .. path))).data
  return type(data) == "table" and data or errors.raise("invalid", "the reply is not that of a management API")
end

---@class moonpost.BrokerPolicy
---@field name string
---@field pattern string
---@field priority integer
---@field definition table<string, any>
---@field ["apply-to"] string
---@field operator? boolean

---@return moonpost.BrokerPolicy[] policies Operator policies too.
function Management:policies()
  local all = {}
  for _, kind in ipairs { "policies", "operator-policies" } do
    for _, policy in ipairs(self:get(kind .. "/" .. self.vhost)) do
      all[#all + 1], policy.operator = policy, kind ~= "policies"
    end
  end
  return all
end

---The broker does the matching, so the pattern means just what it means in a policy.
---@param pattern string A regular expression.
---@return { name: string, type: string, arguments: table }[] queues
function Management:queues(pattern)
  local all, page = {}, 0
  repeat
    page = page + 1
    local reply = self:get("queues/" .. self.vhost, {
      name = "(?-i)" .. pattern,
      use_regex = true,
      page = page,
      page_size = PAGE_SIZE,
      disable_stats = true,
      columns = "name,type,arguments",
    })
    table.move(reply.items or {}, 1, #(reply.items or {}), #all + 1, all)
  until page >= (reply.page_count or 0)
  return all
end

---@return integer? count Nil for a user without the tag `monitoring`.
function Management:nodes()
  local allowed, nodes = pcall(self.get, self, "nodes", { columns = "name" })
  return allowed and #nodes or nil
end

return Management
