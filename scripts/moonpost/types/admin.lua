---@meta moonpost.types.admin
-- The contract of the HTTP server under the admin side and the webhooks.

---@class moonpost.ListenOptions
---@field address string Numeric.
---@field port integer Zero takes a free one.
---@field connections integer Further clients wait in the kernel's queue.
---@field seconds number How long a client has for a request's head, for its body, and to take the reply.
---@field room integer Bytes for all the bodies that are being read.
---@field small? integer So many bytes of each body need no room.

---A request that has a body comes twice: first without `body`, and again, under a new ticket, once `admit` has
---let the body in. Each ticket needs one `admit` or `reply`; until then its client has no deadline.
---@class moonpost.Arrival
---@field ticket integer
---@field method string
---@field target string As it was sent.
---@field headers string[] Name, value, name, value...
---@field body? string
---@field dropped? "limit"|"room"|"headers" Why the body, or some headers, are missing.

---After `close`, `admit` and `reply` do nothing.
---@class moonpost.HttpServer: moonpost.Closable
---@field next fun(self: moonpost.HttpServer): moonpost.Arrival?
---@field admit fun(self: moonpost.HttpServer, ticket: integer, limit: integer)
---@field reply fun(self: moonpost.HttpServer, ticket: integer, status: integer, headers: table<string, string>, body: string)

---@class moonpost.AdminBinding
---@field listen fun(id: integer, options: moonpost.ListenOptions): moonpost.HttpServer?, integer|string The port, or the reason.

---What a webhook's `verify` gets.
---@class moonpost.WebhookRequest
---@field headers table<string, string> By lower-case name; repeats are joined with ", ".
---@field body string The exact bytes.
---@field query table<string, string> Decoded.
---@field target string The path and the query, as they were sent.

---@class (partial) moonpost.Host
---@field admin moonpost.AdminBinding Absent in the test kit.
