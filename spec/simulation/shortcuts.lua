-- Shortcuts that look harmless: the promise that each breaks, and the patches that put it into the real code.
-- `under` narrows the simulation to the faults and the work that bring it out, which keeps the search short.
-- `seed` is tried before the search, where that would still be long.

local LOST, FREE = "nothing is lost", "an outage costs no attempts"

return {
  {
    name = "acks a delivery whose lease is another's",
    breaks = LOST,
    under = { faults = { "crash" } },
    {
      "roles.consumer",
      "self:later(delivery, math.min(BUSY_SECONDS, 0.01 * 2 ^ delivery.waits))",
      "self:ack(delivery)",
    },
  },
  {
    name = "acks before its retry is confirmed",
    breaks = LOST,
    under = { faults = { "nack" } },
    {
      "roles.consumer.handoff",
      "err = select(2, needs.publisher:send(copy_of(delivery, queue)))",
      "needs.publisher:begin(copy_of(delivery, queue))",
    },
  },
  {
    name = "acks before its failure notice is confirmed",
    breaks = LOST,
    under = { faults = { "nack" } },
    { "roles.producer", "self.publisher:send(Parcel.address(", "self.publisher:begin(Parcel.address(" },
  },
  {
    name = "acks a delivery whose attempts are used up",
    breaks = LOST,
    under = { faults = { "crash" }, job = "count" },
    { "roles.consumer", 'verdict == "stale" and delivery.round then', 'verdict == "stale" or verdict == "spent" then' },
  },
  {
    name = "commits without a look at the done mark",
    breaks = "one commit",
    under = { faults = { "pause" } },
    { "ledger.redis.commit", "won[digest] or (done and done[place])", "won[digest]" },
  },
  {
    name = "replays in the round that has failed",
    breaks = "a replay runs",
    under = { faults = {} },
    { "roles.failed", "message.replay_of = record.round + 1,", "message.replay_of = record.round," },
    { "ledger.redis.failure_replay", "tonumber(old[2]) + 1", "tonumber(old[2])" },
  },
  {
    name = "stores a failure without a look at the done mark",
    seed = 61,
    breaks = "the failed store tells the truth",
    or_breaks = "a replay runs", -- Once the operator has replayed the false record.
    under = { faults = { "pause", "cut" }, job = "count" },
    { "ledger.redis.failure_store", '"consume" and ledger.done(consumer, { digest })[1]', '"consume" and false' },
  },
  {
    name = "applies the staged writes of a duplicate",
    breaks = "one commit",
    under = { faults = { "pause" } },
    { "ledger.redis.commit", "first and redis.pcall(", '(first or ARGV[at + 1] ~= "SET") and redis.pcall(' },
  },
  {
    name = "publishes the staged sends of a duplicate",
    breaks = "only what is committed is sent",
    under = { faults = { "pause" }, job = "order" },
    {
      "roles.consumer",
      'events:emit("duplicate", delivery)\n    else',
      "self.needs.hand_on(staged and staged.sends or {}) else",
    },
  },
  {
    name = "charges an attempt that met an outage",
    seed = 73,
    breaks = FREE,
    under = { faults = { "outage" }, job = "note" },
    { "roles.consumer.attempts", 'err.code ~= "retry" and attempt.outage', "false" },
  },
  {
    name = "forgets the steps that have finished",
    breaks = "a finished step is not run again",
    under = { faults = {}, job = "order" },
    { "roles.consumer.steps", "earlier = attempt.history and attempt.history.steps[name]", "earlier = nil" },
  },
  {
    name = "runs a once step whose worker died in it",
    breaks = "a once step is not repeated",
    or_breaks = "no letter is posted twice",
    under = { faults = { "crash" }, job = "order" },
    { "roles.consumer.attempts", "history and history.uncertain", "false" },
  },
  {
    name = "deletes an outbox record whose connection was cut",
    seed = 29,
    breaks = LOST,
    under = { faults = { "cut", "outage" } },
    { "roles.producer", "home:leave(envelope)", "home:forget { envelope }" },
  },
  {
    name = "deletes a bundle before its last message is confirmed",
    seed = 43,
    breaks = LOST,
    under = { faults = { "cut", "nack" }, job = "burst" },
    { "ledger.bundle", "unconfirmed == 0", "unconfirmed == 1" },
  },
  {
    name = "takes a refused publish for a confirmed one",
    breaks = LOST,
    under = { faults = { "nack" } },
    {
      "roles.producer",
      'if outcome == "away" then',
      'if outcome == "refused" then outcome = "confirmed" end if outcome == "away" then',
    },
  },
  {
    name = "charges a publish whose connection was cut",
    seed = 21,
    breaks = FREE,
    under = { faults = { "cut", "outage" }, job = "order" },
    {
      "roles.producer",
      'if outcome == "away" then',
      'if outcome == "away" then outcome = "refused" end if false then',
    },
  },
  {
    name = "begins a transaction before its check is confirmed",
    seed = 58,
    breaks = LOST,
    under = { faults = { "crash", "nack" }, job = "move" },
    {
      "api.sending",
      "errors.check(worker.checks:schedule(hollow, 1, worker:deadline()))",
      "worker.loop:spawn(function() worker.checks:schedule(hollow, 1) end)",
    },
  },
  {
    name = "resends without scheduling the next check",
    breaks = LOST,
    under = { faults = { "purge" }, job = "count" },
    { "roles.checker", "check.number < #plan.after", "false" },
  },
  {
    name = "takes a check as answered without its receipts",
    breaks = LOST,
    under = { faults = { "purge" }, job = "count" },
    { "ledger.redis.receipts_check", "ledger.receipted(ARGV[at], ARGV[at + 1])", "true" },
  },
  {
    name = "acks a check before it has passed it on",
    seed = 170,
    breaks = LOST,
    under = { faults = { "purge", "crash" }, job = "count" },
    {
      "worker.own_queue",
      "local handled, defect =",
      'if self.queue:find "checks$" then delivery.channel:ack(delivery.tag) end local handled, defect =',
    },
  },
  {
    name = "resends a transaction that was rolled back",
    breaks = "only what is committed is sent",
    under = { faults = {}, job = "move" },
    { "roles.producer.resender", "fresh ~= nil or not check.hollow", "true" },
  },
}
