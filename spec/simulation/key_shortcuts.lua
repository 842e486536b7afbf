-- Shortcuts with keys and batches, in the form of shortcuts.lua. They run under the workload of desk.lua.

local ORDER, LIMITS, LAST = "a key keeps its order", "a key keeps its limits", "a burst ends with its last data"

return {
  {
    name = "acks a delivery before it is parked",
    breaks = "nothing is lost",
    under = { faults = { "crash", "outage" }, job = "foreign" },
    {
      "roles.consumer.keys",
      "self.arrivals:add(delivery, #delivery.body)",
      "delivery.channel:ack(delivery.tag); delivery.channel = { ack = function() end }; self.arrivals:add(delivery)",
    },
  },
  {
    name = "lets every worker read an ordered queue",
    breaks = ORDER,
    under = { faults = { "crash" }, job = "foreign" },
    { "roles.consumer.intake", "spec.sole_reader and SoleReader.new(needs, spec.queue) or nil", "nil" },
  },
  {
    name = "lets a key go on while its message waits for a retry",
    breaks = ORDER,
    under = { faults = {}, job = "foreign" },
    { "roles.consumer.keys", 'self.consumer.spec.ordered and "sleep" or "yield"', '"yield"' },
  },
  {
    name = "lets a key go on past a failure for good",
    breaks = ORDER,
    under = { faults = {}, job = "foreign" },
    { "roles.consumer.keys", "self.consumer.spec.ordered == true and delivery.key", "false" },
  },
  {
    name = "returns a message to the end of its line",
    breaks = ORDER,
    under = { faults = {}, job = "foreign" },
    { "ledger.redis.lines_take", '"LPUSH"', '"RPUSH"' },
  },
  {
    name = "publishes a key's next send before the last is confirmed",
    breaks = ORDER,
    under = { faults = { "nack" }, job = "keyed" },
    { "roles.producer.intents", "concurrency = 1", "concurrency = 500" },
  },
  {
    name = "lets a key go on before its staged sends have their places",
    breaks = ORDER,
    under = { faults = { "crash" }, job = "staged" },
    { "roles.consumer.keys", "if not delivery.follow_up then", "if true then" },
  },
  {
    name = "does not count a key's messages that run already",
    breaks = LIMITS,
    under = { faults = {}, job = "tenants" },
    { "ledger.redis.lines_take", "tonumber(counts[index]) or 0", "0" },
  },
  {
    name = "counts a start for a key's rate only when the message is taken",
    breaks = LIMITS,
    under = { faults = {}, job = "throttled" },
    { "roles.consumer.keys", "rate and not counted and", "false and" },
  },
  {
    name = "lets a debounced send that comes late replace a newer one",
    seed = 35,
    breaks = LAST,
    under = { faults = { "crash", "cut" }, job = "edits" },
    { "ledger.redis.outbox_debounce", "elseif ticket <= (tonumber(state[4]) or 0) then", "elseif false then" },
  },
  {
    name = "orders debounced sends by the workers' clocks",
    breaks = LAST,
    under = { faults = { "clock" }, job = "edits" },
    { "ledger.outbox", "debounce.ticket or 0", "debounce.ticket and math.floor(envelope.at * 1e6) or 0" },
  },
  {
    name = "gives a key no new turn when its message is done",
    breaks = "no line is left behind",
    under = { faults = {}, job = "foreign", within = "1m" },
    { "ledger.redis.lines_take", "  offer(going_on)", "" },
  },
  {
    name = "charges a whole list for the failure of its handler",
    breaks = "an outage costs no attempts",
    under = { faults = {}, job = "lists" },
    { "roles.consumer.batches", "(not list[2] or attempts.excused(scope, fault))", "true" },
  },
}
