-- Shortcuts with workflows, in the form of shortcuts.lua. They run under the workload of saga.lua.

return {
  {
    name = "stages again what came before a wait",
    breaks = "one commit",
    under = { faults = {}, job = "payment" },
    { "roles.consumer.waits", "attempt.staged, attempt.passed = nil,", "attempt.passed =" },
  },
  {
    name = "forgets a workflow's journal with a discarded replay",
    seed = 72,
    breaks = "one commit",
    or_breaks = "a finished step is not run again",
    under = { faults = { "discard" }, job = "regret" },
    { "ledger.redis.failure_discard", 'earlier.phase and "F", earlier.wait', 'nil, ""' },
  },
  {
    name = "gives a staged send a new id on each run",
    breaks = "a send has the id that later runs are told",
    under = { faults = {}, job = "payment" },
    { "roles.consumer.staged_ids", "attempt.history and attempt.history.seed or ", "" },
  },
  {
    name = "does not look for an event that came before the wait",
    breaks = "no event is missed",
    under = { faults = {}, job = "endless" },
    { "ledger.workflows", "if early then", "if false then" },
  },
  {
    name = "times a wait out before it has read the events that are queued",
    breaks = "no event is missed",
    under = { faults = { "crash", "hold" }, job = "payment" },
    {
      "roles.consumer.waker",
      "if past_deadline and not spec.awaits then",
      "if past_deadline then",
    },
    { "roles.consumer.waker", "ABANDONED_MILLISECONDS = 3600000", "ABANDONED_MILLISECONDS = 0" },
  },
  {
    name = "answers two waits with one event",
    breaks = "a wait is answered once",
    under = { faults = {}, job = "shared" },
    { "ledger.awaited", "(had[name] or 0)", "0" },
  },
  {
    name = "wakes a sleep for a copy of its message",
    breaks = "a wait is not cut short",
    under = { faults = {}, job = "twins" },
    {
      "ledger.redis.claim",
      "if state.waiting then",
      [[if state.waiting then
        state.due = now
        ledger.save_state(consumer, digest, state)
        call("ZADD", ledger.prefix .. "waiting:" .. consumer .. ":due", now, digest)]],
    },
  },
  {
    name = "undoes the first step first",
    breaks = "every step is undone, last first",
    under = { faults = {}, job = "unpaid" },
    { "roles.consumer.undo", "for index = #undos, 1, -1 do", "for index = 1, #undos do" },
  },
  {
    name = "counts each outcome of an item",
    breaks = "a gather tells the truth about its items",
    under = { faults = { "cut", "crash" }, job = "gather" },
    { "ledger.redis.waits_outcomes", "token .. ARGV[at + 3], outcome) == 1", "token .. ARGV[at + 3], outcome)" },
  },
}
