---@meta moonpost.host
-- The contract of the host: all I/O, time and randomness that Lua may use.
--
-- The program provides it as `moonpost.host`, and the test kit provides one per simulated process. No function
-- here blocks or yields, except `wait`. An object that has news puts its id in the ready queue; Lua takes ids
-- with `ready` and then pulls from the object until it is dry. Expected failures are `nil, reason`; misuse raises.
-- Every object has an idempotent `close`, which is also its `__gc`.

---@class moonpost.Host
---@field now fun(): number Monotonic seconds.
---@field time fun(): number Unix seconds, which may step.
---@field random fun(count: integer): string Unpredictable bytes.
---@field wait fun(seconds: number) Flushes every connection, then sleeps until an id is ready or the time is up.
---@field ready fun(): integer? The next ready id. An object stands in the queue at most once.
---@field log fun(line: string) Writes to stderr, and never waits for a slow reader.
---@field getenv fun(name: string): string?
---@field hostname string
---@field pid integer
---@field amqp { connect: fun(id: integer, address: moonpost.Address): moonpost.AmqpSocket }
---@field redis { connect: fun(id: integer, address: moonpost.Address): moonpost.RedisSocket }
---@field resolver { lookup: fun(id: integer, name: string): moonpost.Lookup }
---@field limit_memory? fun(bytes: integer) Only in the test kit, in place of that of `system`.
---@field number_of? fun(app: table): integer Only in the test kit: the same number for a table on every machine.
---@field system moonpost.System Absent in the test kit.
---@field process moonpost.Processes Absent in the test kit.
---@field files moonpost.Files Absent in the test kit.

---@class moonpost.Tls
---@field ca? string A file of trusted certificates; the system's by default.
---@field cert? string A file with the client's certificate chain.
---@field key? string A file with its key.
---@field name? string The name that the certificate must hold; the address's host by default.

---Each address of the host is tried in turn. Whatever goes wrong arrives as a `closed` event.
---@class moonpost.Address
---@field host string
---@field port integer
---@field tls? moonpost.Tls

---@class moonpost.Lookup
---@field result fun(self: moonpost.Lookup): string[]?, string? Numeric addresses, once the id was ready.
---@field close fun(self: moonpost.Lookup)

---What is written before the connection is up waits for it; what is written after it closed is dropped.
---`close` makes one last try to send what is buffered, and no event follows it.
---@class moonpost.Socket
---@field traffic fun(self: moonpost.Socket): integer, integer Bytes received so far, and bytes not yet sent.
---@field close fun(self: moonpost.Socket)

---`next` returns one event, or nothing when dry:
---  "open"              the connection is up, TLS included
---  "reply", value      a string, an integer, false for nil, or an array of these; a nested error is `{ err = text }`
---  "error", text       an error reply
---  "closed", reason    the last event
---@class moonpost.RedisSocket: moonpost.Socket
---@field send fun(self: moonpost.RedisSocket, command: (string|number)[], most?: integer): integer? Its size; nil, and not sent, if over `most` bytes.
---@field next fun(self: moonpost.RedisSocket): string?, any

---Sends the protocol header by itself; the handshake is the caller's. Methods and their fields have the names that
---rabbitmq-c gives them ("queue.declare", "connection.start-ok"; `routing_key`, `nowait`). A missing field is zero.
---Sending "connection.tune-ok" sets the frame size for `publish`, which takes encoded properties, always sets
---`mandatory`, and leaves nothing in the buffer when it fails.
---
---`next` returns one event, or nothing when dry. `properties` are the bytes as they came, never judged here:
---  "deliver", channel, tag, redelivered, exchange, routing_key, properties, body, consumer_tag
---  "return", channel, reply_text, exchange, routing_key, properties, body
---  "get", channel, tag, redelivered, exchange, routing_key, properties, body
---  "confirm", channel, tag, multiple, accepted
---  "method", channel, name, fields
---  "closed", reason    the last event
---@class moonpost.AmqpSocket: moonpost.Socket
---@field send fun(self: moonpost.AmqpSocket, channel: integer, method: string, fields?: table): boolean?, string?
---@field publish fun(self: moonpost.AmqpSocket, channel: integer, exchange: string, routing_key: string, properties: string, body: string): boolean?, string?
---@field ack fun(self: moonpost.AmqpSocket, channel: integer, tag: integer, multiple: boolean)
---@field heartbeat fun(self: moonpost.AmqpSocket)
---@field next fun(self: moonpost.AmqpSocket): string?, any, any, any, any, any, any, any, any

---@class moonpost.Closable
---@field close fun(self: moonpost.Closable)

---@class moonpost.Reader: moonpost.Closable
---@field read fun(self: moonpost.Reader): string|false|nil Some bytes; false if none yet, and the id follows; nil at the end.

---@class moonpost.Usage
---@field cpu number User and system seconds.
---@field rss integer Resident bytes.
---@field peak_rss integer

---@class moonpost.System
---@field version string
---@field executable string The program's absolute path.
---@field scripts string The folder that holds `moonpost/`.
---@field libraries string The folder that holds `moonpost/native.so`.
---@field uid integer
---@field signal fun(id: integer, name: "TERM"|"INT"|"HUP", urgent?: boolean): moonpost.Closable The id is ready on each arrival. An urgent one ends the process if the loop does not turn within 2 s.
---@field stdin fun(id: integer): moonpost.Reader Works on a file, a pipe or a terminal.
---@field descriptors fun(): integer, boolean How many the process may have, and whether some are free.
---@field isatty fun(descriptor: integer): boolean
---@field usage fun(): moonpost.Usage
---@field free_port fun(): integer A loopback TCP port that nothing listens on, and that the kernel gives to nobody else until this process ends.
---@field notify fun(socket: string, state: string): boolean?, string? Sends a datagram to systemd's socket.
---@field limit_memory fun(bytes: integer) Past this, Lua allocations fail while the watchdog is entered.

---@class moonpost.ProcessOptions
---@field argv string[] No shell; the first word is looked up on the PATH.
---@field env? table<string, string|false> Changes to this process's environment; false removes a name.
---@field cwd? string
---@field stdin? string A file; empty by default.
---@field stdout? string A file to append to; inherited by default.
---@field stderr? string
---@field group? boolean Starts a process group, which `kill` then addresses as a whole.

---A child is sent SIGTERM when this process dies. `close` kills and reaps one that still runs.
---@class moonpost.Process: moonpost.Closable
---@field pid integer
---@field status fun(self: moonpost.Process): integer? The exit status, or 128 plus the signal; nil while it runs.
---@field kill fun(self: moonpost.Process, signal: "TERM"|"INT"|"HUP"|"KILL"|"STOP"|"CONT")

---@class moonpost.Processes
---@field spawn fun(id: integer, options: moonpost.ProcessOptions): moonpost.Process?, string? The id is ready at its exit.
---@field alive fun(pid: integer): boolean

---@class moonpost.FileWatch: moonpost.Closable
---@field add fun(self: moonpost.FileWatch, folder: string): boolean?, string? Watches one folder, not those below it.
---@field next fun(self: moonpost.FileWatch): string? The path of an entry that was written, made, renamed or removed.

---@class moonpost.Files
---@field kind fun(path: string): "file"|"folder"|"other"|nil
---@field list fun(folder: string): string[]?, string? Sorted names, without "." and "..".
---@field make_folder fun(path: string, private?: boolean): boolean?, string? With its parents; one that exists is fine.
---@field temporary_folder fun(prefix: string): string?, string? A new private folder under TMPDIR.
---@field remove fun(path: string): boolean?, string? A file or a whole tree; links are not followed.
---@field absolute fun(path: string): string?, string?
---@field watch fun(id: integer): moonpost.FileWatch

---@type moonpost.Host
local host
return host
