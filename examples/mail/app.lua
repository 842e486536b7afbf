-- A site's notification service: it mails what arrives in emailQueue, and keeps a SQL table of what it could not.

local failed_message = require "failed_message"

return {
  name = "mail",
  routes = {
    leave = { exchange = "emailExchange", routing_key = "email.topic.leave" },
  },
  consumers = {
    email = {
      queue = "emailQueue",
      exchange = "emailExchange",
      bind = "email.topic.*",
      retry = { "30s", "30s", "30s" },
      handler = require "handlers.email",
    },
  },
  on_failed = failed_message.failed,
  on_recovered = failed_message.recovered,
}
