---@meta
-- app.lua as users write it, for their editors. What the keys become is in app/keys.lua.

---Bytes, or a number and a unit, which is `B`, `KiB`, `MiB` or `GiB`: "8MiB".
---@alias moonpost.Size string|integer

---No value has this type, so the checker flags a key that is not listed.
---@alias moonpost.UnknownKey "no such key: check the spelling"

---What app.lua returns.
---@class moonpost.App
---@field [string] moonpost.UnknownKey
---@field name string Prefixes the app's queues and Redis keys. A reload cannot change it.
---@field routes? table<string, moonpost.Route> What the app sends.
---@field consumers? table<string, moonpost.Consumer> What the app handles.
---@field timers? table<string, moonpost.AppTimer> Each tick runs on one worker.
---@field webhooks? table<string, moonpost.Webhook> Each takes POST /NAME on MOONPOST_WEBHOOKS.
---@field tables? table<string, moonpost.MessageTable> Message tables in MOONPOST_SQL_URL.
---@field inbox? moonpost.AppInbox Where `msg:transaction` keeps its rows. With this key, the table must exist at the start.
---@field databases? string|string[] Further databases. The URL of "billing" is in MOONPOST_SQL_BILLING_URL.
---@field exchanges? table<string, moonpost.Exchange> Only for those that are not topic exchanges of the app's own.
---@field on_failed? fun(failure: moonpost.Failure): ...any Runs at least once for each failure.
---@field on_recovered? fun(failure: moonpost.Failure): ...any Runs at least once when a failure turns to `success`.
---@field queue_type? "quorum"|"classic" "quorum" by default. A reload cannot change it.
---@field retry_in? "queue"|"ledger" Where retries wait: in the broker's wait queues, which is the default, or in Redis.
---@field partitions? integer 1 by default; more for Redis Cluster. It cannot change once there is data.
---@field server_timeout? moonpost.Duration How long a call waits for a server that is away. "30s" by default.
---@field shutdown? moonpost.Duration How long a stopping worker lets its handlers finish. "25s" by default.
---@field release? string A label for this version of the code, such as "v1.4". It is shown before the digest of the files.
---@field keep_recovered? moonpost.Duration How long a record of status `success` stays. "7d" by default.
---@field limits? moonpost.AppLimits

---@class moonpost.Route
---@field [string] moonpost.UnknownKey
---@field exchange string
---@field routing_key? string The route's name by default.
---@field delivery? "outbox"|"check" "outbox" by default.
---@field retry? moonpost.Duration[] The waits between publishes that the broker refuses. `{ "1s", "3s", "10s" }` by default.
---@field check_after? moonpost.Duration[] The waits between checks. `{ "5m", "10m", "20m" }` by default.
---@field expect? string|string[] Whose receipts a check wants, as "app.consumer". By default, this app's consumers of the route.
---@field resend? fun(id: string): ...any Returns the message's data again, or `moonpost.ROLLED_BACK`.
---@field validate? fun(data: any): ...any Refuses a send by raising, or with nil or false and a reason.
---@field trace? boolean Keeps a timeline of each message, for `moonpost trace`.

---@class moonpost.Consumer
---@field [string] moonpost.UnknownKey
---@field handler fun(msg: moonpost.Message): ...any With `batch` it gets a list of them. Succeeds by returning. Fails by raising, or with `nil, err` or `false`.
---@field exchange? string
---@field bind? string|string[] Routing keys, or patterns of them.
---@field queue? string "<app>.<consumer>" by default.
---@field queue_type? "quorum"|"classic" The app's by default.
---@field arguments? table<string, any> Further arguments of the queue.
---@field declare? boolean False uses a queue that someone else owns.
---@field retry? moonpost.Duration[]|moonpost.Backoff The waits between attempts, or a rule for them; `{}` means one attempt. `{ "10s", "1m", "5m", "30m", "2h" }` by default.
---@field concurrency? integer Handlers at once in each process. 32 by default.
---@field retry_in? "queue"|"ledger" The app's by default.
---@field prefetch? integer By default twice the concurrency; more while handlers are quick, and less for large bodies.
---@field timeout? moonpost.Duration For one attempt. "30s" by default.
---@field lease? moonpost.Duration How soon a dead worker's message is taken over. "15s" by default.
---@field dedupe? moonpost.Duration How long a message is known to be done. "24h" by default.
---@field crashes? integer Lapsed leases after which a message goes to the failed store. 5 by default.
---@field id? fun(msg: moonpost.Message): ...any Returns a text or an integer that replaces the message's identity.
---@field key? fun(msg: moonpost.Message): ...any Returns a text, an integer, or nil for none. By default the key that the message was sent with.
---@field ordered? boolean|"skip_failed" One key's messages run one at a time, in order. With `true`, a failure for good holds its key.
---@field per_key? moonpost.PerKey Limits for each key, across all workers.
---@field max_parked? moonpost.MaxParked Past these, messages stay in the queue.
---@field batch? moonpost.ConsumerBatch The handler gets a list of messages.
---@field awaits? table<string, moonpost.Await> The events that `msg:wait` can wait for, by name.
---@field require_id? boolean Reject a message that has no id.
---@field envelope? "celery"|"cloudevents"|"masstransit"|"nservicebus" Takes the id and the data from where that framework puts them.
---@field decode? fun(msg: moonpost.Message): ...any Makes `msg.data` from `msg.content`, in place of JSON.
---@field numbers? "exact" A JSON number that is no 64-bit integer comes as a string of its digits.
---@field validate? fun(data: any): ...any Rejects a message by raising, or with nil or false and a reason.
---@field rate? moonpost.ConsumerRate Over all workers.
---@field breaker? moonpost.ConsumerBreaker
---@field trace? boolean Keeps a timeline of each message, for `moonpost trace`.

---@class moonpost.Await
---@field [string] moonpost.UnknownKey
---@field exchange string
---@field bind string|string[] Routing keys, or patterns of them.
---@field key? fun(event: moonpost.Message): ...any Returns a text, an integer, or nil to ignore the event. By default the key that it was sent with.
---@field keep? moonpost.Duration How long an event can answer a wait that begins after it. "24h" by default.

---@class moonpost.Backoff
---@field [string] moonpost.UnknownKey
---@field first moonpost.Duration The first wait.
---@field factor? number Each wait is this many times the one before. 2 by default.
---@field max? moonpost.Duration The longest wait. "1h" by default.
---@field attempts? integer In all. 10 by default.
---@field jitter? number With 0.2, each wait is up to a fifth longer or shorter. 0 by default.

---@class moonpost.PerKey
---@field [string] moonpost.UnknownKey
---@field concurrency? integer Messages of one key at a time.
---@field rate? moonpost.ConsumerRate

---@class moonpost.MaxParked
---@field [string] moonpost.UnknownKey
---@field count? integer 1,000,000 by default.
---@field bytes? moonpost.Size "1GiB" by default.

---@class moonpost.ConsumerBatch
---@field [string] moonpost.UnknownKey
---@field size integer The most messages in a list.
---@field wait? moonpost.Duration How long a list that is not full waits for more. "1s" by default.

---@class moonpost.ConsumerRate
---@field [string] moonpost.UnknownKey
---@field limit integer Attempts that may start within `per`.
---@field per? moonpost.Duration "1s" by default.

---@class moonpost.ConsumerBreaker
---@field [string] moonpost.UnknownKey
---@field failures? integer Failures in a row after which messages wait. 5 by default.
---@field cooldown? moonpost.Duration The wait before one message probes. "30s" by default.

---@class moonpost.Tick
---@field name string The timer's.
---@field time number When it was due, in Unix seconds.
---@field missed boolean No worker ran at that time.

---@class moonpost.AppTimer
---@field [string] moonpost.UnknownKey
---@field handler fun(tick: moonpost.Tick): ...any
---@field every? moonpost.Duration Either this or `cron`.
---@field cron? string As in "0 * * * *".
---@field timezone? string For `cron`, as in "Europe/Paris".
---@field missed? "once"|"skip" What becomes of ticks while no worker ran. "once" by default.
---@field timeout? moonpost.Duration "5m" by default.

---@class moonpost.Webhook
---@field [string] moonpost.UnknownKey
---@field route string The body is sent on it, byte for byte.
---@field verify fun(request: moonpost.WebhookRequest): ...any Returns the message's id, or true for a new one. Anything else gets 401.
---@field headers? string|string[] Those of the request that are copied to the message.
---@field timeout? moonpost.Duration For `verify`. "5s" by default.
---@field max_size? moonpost.Size Of the body. `limits.body` by default.

---@class moonpost.MessageTable
---@field [string] moonpost.UnknownKey
---@field table? string "moonpost_messages" by default.
---@field keep? moonpost.Duration How long a row stays once it is sent. "7d" by default.
---@field poll? moonpost.Duration "1s" by default.
---@field database? string One of `databases`; by default that of MOONPOST_SQL_URL.

---@class moonpost.AppInbox
---@field [string] moonpost.UnknownKey
---@field table? string "moonpost_inbox" by default.
---@field keep? moonpost.Duration How long a row stays. It must outlast the retries. "7d" by default.
---@field database? string The one of `databases` that `msg:transaction` uses unless it names another.

---@class moonpost.Exchange
---@field [string] moonpost.UnknownKey
---@field type? "topic"|"direct"|"fanout" "topic" by default.
---@field declare? boolean False uses an exchange that someone else owns.

---@class moonpost.AppLimits
---@field [string] moonpost.UnknownKey
---@field body? moonpost.Size "8MiB" by default; it holds for the inflated size too.
---@field id? integer Bytes. 255 by default.
---@field nesting? integer Of JSON and of headers. 64 by default.
---@field memory? moonpost.Size Of the process's Lua. "512MiB" by default.
---@field cpu? moonpost.Duration What a handler may use without a wait. "1s" by default.
---@field outbox? integer Records, past which new sends are refused. 1,000,000 by default.
---@field unconfirmed? moonpost.Size Past this, records wait in the outbox. "16MiB" by default.
---@field held? moonpost.Size Of deliveries in hand. Past this, a worker reads no more. "128MiB" by default.
