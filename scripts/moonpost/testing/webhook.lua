-- `t:webhook`: a request that enters where the listener's sockets would hand it over.

local Webhooks = require "moonpost.webhooks"
local errors = require "moonpost.errors"
local native = require "moonpost.native"
local schema = require "moonpost.app.schema"
local text = require "moonpost.text"

---@class moonpost.testing.WebhookPost
---@field body? string
---@field json? any In place of `body`.
---@field headers? table<string, string|number>
---@field query? table<string, string|number>

---@class moonpost.testing.WebhookReply
---@field status integer
---@field body string
---@field id? string The message's, if the status is 202.

---@type moonpost.Check
local function word(value, path)
  return type(value) == "number" and tostring(value) or schema.of_type "string"(value, path)
end

local check = schema.record {
  body = { schema.of_type "string" },
  json = {
    function(value, path)
      local encoded, reason = native.json.encode(value)
      return encoded or schema.refuse(path, "%s", reason)
    end,
  },
  headers = { schema.map(word, word), default = {} },
  query = { schema.map(word, word), default = {} },
}

---@param worker moonpost.Worker
---@param name string
---@param post? moonpost.testing.WebhookPost
---@return moonpost.testing.WebhookReply
return function(worker, name, post)
  local given, headers, query = check(post or {}, "t:webhook"), {}, {}
  if given.body and given.json then
    errors.raise("invalid", "t:webhook: give only one of `body` and `json`")
  end
  local typed = not given.json
  for _, header in ipairs(text.keys(given.headers)) do
    table.move({ header, given.headers[header] }, 1, 2, #headers + 1, headers)
    typed = typed or header:lower() == "content-type"
  end
  table.move({ "Content-Type", "application/json" }, 1, typed and 0 or 2, #headers + 1, headers)
  for index, key in ipairs(text.keys(given.query)) do
    query[index] = (index == 1 and "?" or "&") .. native.url_encode(key) .. "=" .. native.url_encode(given.query[key])
  end
  local target = "/" .. native.url_encode(word(name, "t:webhook")) .. table.concat(query)
  worker.webhooks = worker.webhooks or Webhooks.new(worker)
  local arrival =
    { ticket = 0, method = "POST", target = target, headers = headers, body = given.body or given.json or "" }
  local answer = assert(worker.webhooks.listener:answer(arrival))
  return { status = answer.status, body = answer.body, id = native.json.decode(answer.body).id }
end
