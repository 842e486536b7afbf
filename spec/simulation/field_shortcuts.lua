-- What release 0.1.0 did wrong on servers and with handlers as people have them, put back into the real code.
-- The entries are like those of shortcuts.lua.

local LOST, FREE, LEAK = "nothing is lost", "an outage costs no attempts", "no key leaks"

return {
  {
    name = "requeues what it holds at a pause or a stop",
    breaks = LOST,
    under = { faults = { "limit", "hold", "restart" }, job = "order", setting = "open_breaker" },
    { "roles.consumer.handoff", "elseif not delivery.redelivered and (in_order or", "elseif (true or" },
  },
  {
    name = "requeues what an open breaker holds back",
    breaks = LOST,
    under = { faults = { "limit" }, job = "order", setting = "open_breaker" },
    {
      "roles.consumer.gate",
      "self.changed:wait(wait)",
      [[self.changed:wait(wait / 4)
      for _, held in ipairs(consumer.intake:take(100)) do
        held.channel:nack(held.tag, true)
        consumer.intake:finish()
      end]],
    },
  },
  {
    name = "lets its wait queues expire",
    breaks = LOST,
    under = { faults = { "expires" }, job = "anonymous", setting = "slow_retry" },
    { "worker.topology.upkeep", "self.stopped or self.mover:touch(item.queue)", "self.stopped" },
  },
  {
    name = "takes a count of 0 consumers for a cancel",
    seed = 72,
    breaks = LOST,
    under = { faults = { "limit", "doubt" }, job = "twins" },
    {
      "worker.topology",
      "self.depths[name] = answer and",
      [[local taker = self.subscriptions[name]
      if answer and answer.consumer_count == 0 and taker and taker:taking() then taker:cancelled() end
      self.depths[name] = answer and]],
    },
  },
  {
    name = "leaves retries to return to a consumer's former queue",
    breaks = "all comes to rest",
    under = { faults = { "deploy" }, job = "count" },
    { "worker.topology.cleanup", "if target and not self.draining[name] then", "if false then" },
  },
  {
    name = "removes a binding that another worker still has",
    breaks = "a binding stays while it is wanted",
    under = { faults = { "deploy" }, job = "flood" },
    { "worker.topology.leftovers", '(report.declares or ""):gmatch', '(""):gmatch' },
  },
  {
    name = "runs a step under an id that it has only made up",
    breaks = "a step keeps its key",
    under = { faults = { "crash" }, job = "anonymous" },
    { "roles.consumer.steps", "if attempt.delivery.anonymous and", "if false and" },
  },
  {
    name = "runs a once step again after a gateway's error",
    breaks = "no letter is posted twice",
    under = { faults = {}, job = "letter" },
    { "clients.http", "{ [502] = true, [504] = true }", "{}" },
  },
  {
    name = "runs a replay whose record was discarded",
    breaks = "a discarded replay does not run",
    or_breaks = "a finished step is not run again", -- If its claim was on its way at the discard.
    under = { faults = { "discard" }, job = "doomed" },
    { "ledger.redis.failure_discard", 'old[1] == "replaying" and', "false and" },
  },
  {
    name = "charges a timeout that a spinning neighbour has caused",
    breaks = FREE,
    under = { faults = {}, job = "spin" },
    { "roles.consumer.attempts", "stolen > 0 and", "false and" },
  },
  {
    name = "charges a lack of memory that a greedy neighbour has caused",
    breaks = FREE,
    under = { faults = {}, job = "greed" },
    { "roles.consumer.attempts", "faults.is_memory(fault) and", "false and" },
  },
  {
    name = "lets copies of one slow message fill the prefetch",
    breaks = "no consumer starves",
    under = { faults = {}, job = "twins", setting = "fixed_prefetch", patience = "700ms" },
    { "roles.consumer", "self.intake:has_twin(delivery)", "false" },
  },
  {
    name = "fails a message for good whose `id` function met an outage",
    breaks = "no `id` function fails",
    or_breaks = FREE, -- Once the operator has replayed it.
    under = { faults = { "outage" }, job = "count", setting = "named" },
    { "roles.consumer.identify", "spec.id)\n  if failure and", "spec.id)\n  if false and" },
  },
  {
    name = "never frees the claim of a message that does not come back",
    breaks = LEAK,
    under = { faults = { "crash" }, job = "anonymous" },
    { "ledger.redis.overdue", 'elseif verdict == "freed" then', "elseif false then" },
  },
  {
    name = "keeps the notes of a message that is done",
    breaks = LEAK,
    under = { faults = {}, job = "order" },
    { "ledger.redis.commit", '{ "notes", "items",', '{ "items",' },
  },
}
