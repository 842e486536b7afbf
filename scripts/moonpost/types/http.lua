---@meta moonpost.types.http
-- `moonpost.http`, and the contract of the binding under it.

---@class moonpost.HttpOptions
---@field method? string "GET" by default.
---@field url? string
---@field headers? table<string, string|number|(string|number)[]>
---@field query? table<string, string|number|boolean|(string|number|boolean)[]> Added to the URL's own.
---@field json? any The body, sent as JSON.
---@field form? table<string, string|number|boolean|(string|number|boolean)[]> The body, sent URL-encoded.
---@field body? string The body, sent as it is.
---@field auth? { user: string, password: string }|{ bearer: string }
---@field accept? integer[] Statuses outside 2xx that are returned, not raised or followed.
---@field timeout? string For the whole call; "20s" by default.
---@field max_size? integer Bytes of the reply's body once inflated; 8 MiB by default.
---@field redirects? integer How many are followed; 5 by default.
---@field ca? string A file of certificates to trust in place of the system's.
---@field cert? string A file with the client's certificate chain.
---@field key? string A file with its key.

---@class moonpost.HttpResponse
---@field status integer
---@field headers table<string, string> By lower-case name. Repeats are joined with ", "; cookies with a line break.
---@field body string
---@field data any The JSON in the body, decoded on first use; nil for an empty body.

---@class moonpost.HttpWire
---@field method string
---@field url string Without credentials.
---@field headers string[] Lines as libcurl takes them: "Name;" sends an empty value, and "Name:" drops a default.
---@field body? string
---@field limit integer
---@field repeatable boolean It may be sent again if a reused connection closes without a reply.
---@field decodes? boolean libcurl undoes the Content-Encoding, and fails for one that it does not know.
---@field ca? string
---@field cert? string
---@field key? string

---The id is ready once. `result` then gives the status, the headers as name, value, name, value..., and the body; or
---nil, a reason, and the cause "limit", "certificate" or "unprocessed" if it was one of those. `close`
---cancels the exchange.
---@class moonpost.HttpExchange: moonpost.Closable
---@field result fun(self: moonpost.HttpExchange): integer?, any, string?
---@field sent fun(self: moonpost.HttpExchange): boolean Whether the server may have the request.

---@class moonpost.HttpBinding
---@field start fun(id: integer, request: moonpost.HttpWire): moonpost.HttpExchange

---@class (partial) moonpost.Host
---@field http moonpost.HttpBinding

---@class (partial) moonpost.Native
---@field http_date fun(text: string): integer?, string? As Unix seconds.
---@field ascii_host fun(name: string): string?, string? In lower case, and in punycode where it is not ASCII.
---@field resolve_url fun(base: string, reference: string): string?, string?
