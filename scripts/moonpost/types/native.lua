---@meta moonpost.native
-- The contract of the C functions that do no I/O. They are part of the program, and also a Lua module of their
-- own, so that the test kit runs under a stock interpreter. Bad input gives `nil, reason`; misuse raises.

---Integers keep 64 bits, floats their shortest spelling, and `[]` and `{}` their shapes. A null field reads as nil
---and is written again; a null in an array or at the top is `null`. A plain empty table is written as `{}`.
---What could not be kept is refused: an integer past 64 bits, NaN, a NUL in a key, text that is not UTF-8.
---@class moonpost.NativeJson
---@field null lightuserdata
---@field encode fun(value: any, depth?: integer): string?, string? Keys are sorted. Nesting is limited to 64 by default.
---@field decode fun(text: string, depth?: integer, exact?: boolean): any, string? With `exact`, a number that is no 64-bit integer is a string of its digits.
---@field decode_body fun(text: string, depth?: integer, exact?: boolean): any, string?, true? The same; and whether a text that it decoded goes beyond ASCII.
---@field array fun(list?: table): table Marks a table as an array, which matters when it is empty.

---A header value whose AMQP type is spelled out. `kind` is rabbitmq-c's letter, one of `tbBsuIilLfdDSATFVx`.
---The value of a decimal is `{ digits, scale }`; those of "A" and "F" are a list and a table of further values.
---@class moonpost.Typed
---@field kind string
---@field value any

---@class moonpost.Properties
---@field content_type? string
---@field content_encoding? string
---@field headers? table<string, any>
---@field delivery_mode? integer
---@field priority? integer
---@field correlation_id? string
---@field reply_to? string
---@field expiration? string
---@field message_id? string
---@field timestamp? integer
---@field type? string
---@field user_id? string
---@field app_id? string
---@field cluster_id? string

---Plain values are written as "t", "l", "d", "S", "A" (a sequence, or a `json.array`), "F" (keys sorted) and "V"
---(`json.null`). They are read back plain, a decimal as a float; with `exact`, each value that would be written
---as another type comes back as a Typed. Nesting is limited to `depth`, 64 by default.
---@class moonpost.NativeAmqp
---@field typed fun(kind: string, value: any): moonpost.Typed
---@field encode_properties fun(properties: moonpost.Properties, depth?: integer): string?, string? Flags first, without class, weight and size.
---@field decode_properties fun(bytes: string, exact?: boolean, depth?: integer): moonpost.Properties?, string?
---@field peek fun(bytes: string): string?, boolean, string?, boolean? The `message_id`; whether only a full decoding can tell more, since there are other headers, there is a `content_encoding` or a priority, or the bytes are bad; a valid `traceparent` that is the only header; and whether its last flags are all off.
---@field encode_table fun(fields: table): string?, string? Of any size.
---@field decode_table fun(bytes: string): table?, string?
---@field write_records fun(envelopes: moonpost.Envelope[], extras: table<integer, string>, with_sizes?: boolean): string Their outbox records, end to end; then, if asked for, the size of each in 4 bytes. The envelopes must be plain tables.

---@class moonpost.Url
---@field scheme string
---@field host string An IPv6 address comes without its brackets.
---@field port? integer
---@field user? string Decoded.
---@field password? string Decoded.
---@field path string As written; "/" when there is none.
---@field query? string As written.
---@field fragment? string

---Stops code that holds the CPU. Between `enter` and `leave` it watches the coroutine last named. Once the limit
---is passed, that coroutine yields no values, or raises where it cannot yield, as soon as it is outside the
---sources named to `spare`; so does any that `switch` names afterwards. Code that still does not let go, such as
---one long C call, ends the process at ten times the limit, and no sooner than after a second. Calls may nest.
---@class moonpost.Watchdog
---@field enter fun(thread: thread, seconds: number) `math.huge` sets no CPU limit.
---@field resume fun(thread: thread, seconds: number, a: any, b: any): boolean, boolean, any, any, any, any `enter`, `coroutine.resume` and `leave` in one: what `leave` returns, then the first five results of `resume`.
---@field switch fun(thread: thread) Does nothing outside `enter` and `leave`.
---@field leave fun(): boolean Whether the limit was passed.
---@field spare fun(source_prefix: string)

---The memory of one worker of the test kit. While it is in use and the watchdog is entered, each new block is charged
---to it until the block is freed, and one that would pass the limit is refused.
---@class moonpost.Budget
---@field limit fun(self: moonpost.Budget, bytes: integer) It has none at first.
---@field use fun(self: moonpost.Budget) Until another is used, or this one is closed as a `<close>` variable.

---@class moonpost.NativeCrypto
---@field digest fun(algorithm: string, bytes: string): string?, string?
---@field hmac fun(algorithm: string, key: string, bytes: string): string?, string?
---@field equal fun(a: string, b: string): boolean Its time depends only on the lengths.
---@field random fun(count: integer): string?, string?
---@field unbase64 fun(text: string): string?, string? Of the standard alphabet, with its padding.

---The times are Unix seconds. Bytes that are not UTF-8 are spelt as `\xNN`.
---@alias moonpost.WriteSpan fun(context: moonpost.TraceContext, parent: moonpost.TraceContext?, shape: string, attributes: moonpost.SpanAttributes, began: number, ended: number, error: string?, links: moonpost.TraceContext[]?): string

---@class moonpost.NativeOtlp
---@field protobuf_span moonpost.WriteSpan As a field of `ScopeSpans`.
---@field protobuf_attributes fun(list: moonpost.SpanAttributes, field: integer): string
---@field json_span moonpost.WriteSpan Its shape leaves the list of attributes open.
---@field json_attributes fun(list: moonpost.SpanAttributes): string With a comma before each.

---@class moonpost.Native
---@field otlp moonpost.NativeOtlp
---@field crypto moonpost.NativeCrypto
---@field json moonpost.NativeJson
---@field amqp moonpost.NativeAmqp
---@field watchdog moonpost.Watchdog
---@field budget fun(): moonpost.Budget
---@field can_yield fun(thread: thread|false): boolean Whether it is the running coroutine, and may yield here.
---@field digest fun(...: string): string The first 14 bytes of the SHA-256 of the strings, end to end.
---@field identity fun(scope: string, name: string): string The digest of a byte with the scope's length, the scope and the name.
---@field sha1 fun(bytes: string): string In hex.
---@field uuids fun(bytes: string): string[] A UUID of version 4 for each 16 random bytes, in reverse order.
---@field is_traceparent fun(text: string): boolean Whether it is a valid one of version 00.
---@field traceparents fun(bytes: string, threshold: integer): string[], table<integer, true> One for each 16 random bytes, whose span's id repeats the start of its trace's; and which are sampled, since the last seven bytes of their trace's id reach the threshold.
---@field cases fun(codepoint: integer): integer, integer Its lower case and its upper case, under any locale.
---@field hex fun(bytes: string): string
---@field base64 fun(bytes: string): string
---@field inflate fun(bytes: string, limit: integer): string?, string? In the wrapper of gzip or of zlib.
---@field to_utf8 fun(bytes: string, charset: string, limit: integer): string?, string? The charset has a name of iconv's.
---@field parse_url fun(url: string): moonpost.Url?, string? Any scheme. The reason never quotes the URL.
---@field url_decode fun(text: string): string
---@field url_encode fun(text: string): string

---@type moonpost.Native
local native
return native
