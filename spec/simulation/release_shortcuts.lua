-- Shortcuts with a canary, in the form of shortcuts.lua. They run under the workload of desk.lua.

return {
  {
    name = "charges a message for its canary's failure",
    breaks = "an outage costs no attempts",
    under = { faults = { "canary" }, job = "foreign" },
    { "roles.consumer.trial", "if new and own then", "if false then" },
  },
  {
    name = "commits what a canary has failed",
    breaks = "nothing is lost",
    under = { faults = { "canary" }, job = "foreign" },
    { "roles.consumer.trial", "return self:excuse(delivery, failure) or attempts.run(consumer, delivery)", "return" },
  },
  {
    name = "runs what a canary has failed at once, whatever the rate limit",
    breaks = "a key keeps its limits",
    under = { faults = { "canary" }, job = "throttled" },
    { "roles.consumer.trial", "if spec.rate or (spec.per_key and spec.per_key.rate) then", "if false then" },
  },
  {
    name = "splits a list on its canary, and charges the message that is left",
    breaks = "an outage costs no attempts",
    under = { faults = { "canary" }, job = "lists" },
    {
      "roles.consumer.trial",
      'if side == "old" then\n    return old:split(',
      "if again[1] then\n    return self.batches[side]:split(",
    },
  },
}
