-- `moonpost manual`: the man page, made from the commands' own definitions.

local cli = require "moonpost.cli"

local HEAD = [[
.TH MOONPOST 1 "" "Moonpost %s" "User Commands"
.SH NAME
moonpost \- reliable messaging on RabbitMQ and Redis, with handlers in Lua
.SH SYNOPSIS
.B moonpost
.I COMMAND
.RI [ OPTION ...]
.SH DESCRIPTION
An app is a folder whose
.I app.lua
names routes to send on, and consumers with their Lua handlers.
Moonpost runs it, and sees to the outbox, confirms, duplicates, retries and failed messages.
.SH COMMANDS
Each also takes
.BR \-\-help .]]

local SECTIONS = {
  {
    "ENVIRONMENT",
    { "MOONPOST_AMQP_URL, MOONPOST_REDIS_URL", "The two servers. Without them, `moonpost dev` starts private ones." },
    { "MOONPOST_SMTP_URL, MOONPOST_SQL_URL", "The servers for mail and SQL, if the app uses them." },
    { "MOONPOST_SQL_NAME_URL", "The database NAME of the app's databases." },
    { "MOONPOST_ADMIN, MOONPOST_ADMIN_TOKEN", "The host:port of the dashboard, API and metrics, and their token." },
    { "MOONPOST_ADMIN_READ_TOKEN, MOONPOST_ADMIN_SEND_TOKEN", "A token that only reads, and one that only sends." },
    { "MOONPOST_WEBHOOKS", "The host:port at which the app's webhooks are taken." },
    { "MOONPOST_MANAGEMENT_URL", "RabbitMQ's management API, through which `moonpost doctor` reads its policies." },
    { "MOONPOST_AMQP_URL_FILE, ...", "With _FILE after it, any of the above names a file that holds the value." },
    { "MOONPOST_LOG_LEVEL", "debug, info, warn or error." },
    { "MOONPOST_LOG_FORMAT", "text or json." },
    { "OTEL_EXPORTER_OTLP_ENDPOINT, OTEL_...", "The OpenTelemetry collector that gets spans, and its settings." },
    { "NOTIFY_SOCKET", "Where a worker tells systemd that it is ready, reloading or stopping." },
  },
  {
    "SIGNALS",
    { "SIGHUP", "A worker loads the app again, and keeps the old code if that fails." },
    { "SIGTERM, SIGINT", "A worker lets its handlers finish, and exits. A SIGINT after that ends it at once." },
  },
  { "EXIT STATUS", { "0", "Done." }, { "1", "Failed." }, { "2", "Wrong usage." } },
}

local TAIL = [[
.SH EXAMPLES
.nf
moonpost new shop && cd shop && moonpost dev
moonpost send order.created \(aq{"id": 1, "customer": "Ada"}\(aq
moonpost failed replay \-\-all \-\-consumer thanks
.fi
.SH SEE ALSO
The manual, in
.I share/doc/moonpost
under the same prefix as the program.
]]

---@param words string
---@return string
local function roff(words)
  return (words:gsub("\\", "\\e"):gsub("%-", "\\-"):gsub("`(.-)`", "\\fB%1\\fR"):gsub("^[.']", "\\&%0"))
end

---@param term string
---@param meaning string
---@return string
local function item(term, meaning)
  return (".TP\n\\fB%s\\fR\n%s"):format(roff(term), roff(meaning))
end

---@param lines string[]
---@param name string
---@param summary string
local function describe(lines, name, summary)
  local _, parser = cli.find(name)
  if not parser then
    local words = ("%s. See `moonpost %s --help`."):format(summary, name)
    lines[#lines + 1] = (".SS moonpost %s\n%s"):format(name, roff(words))
    return
  end
  local heading, at = "moonpost " .. name, #lines + 1
  lines[at] = ""
  for _, argument in ipairs(parser._arguments) do
    heading = heading .. " " .. argument:_get_usage()
    lines[#lines + 1] = item(argument:_get_argname(1), argument:_get_description())
  end
  for _, option in ipairs(parser._options) do
    if option._name ~= "-h" and not option._hidden then
      lines[#lines + 1] = item(table.concat(option:_get_label_lines(), " "), option:_get_description())
    end
  end
  lines[at] = (".SS %s\n%s."):format(roff(heading), roff(summary))
end

---@type moonpost.Command
return {
  define = function() end,
  run = function(loop)
    local lines = { HEAD:format(loop.host.system.version) }
    for _, entry in ipairs(cli.COMMANDS) do
      describe(lines, entry[1], entry[2])
    end
    for _, section in ipairs(SECTIONS) do
      lines[#lines + 1] = ".SH " .. section[1]
      for index = 2, #section do
        lines[#lines + 1] = item(section[index][1], section[index][2])
      end
    end
    io.stdout:write(table.concat(lines, "\n"), "\n", TAIL)
  end,
}
