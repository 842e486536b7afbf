-- The command line: finds the command, parses its words, runs it as a task and gives the exit status.

local argparse = require "argparse"
local errors = require "moonpost.errors"
local output = require "moonpost.cli.output"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

---What a module in this folder returns. A command fails by raising a moonpost.Error; code "usage" gives status 2.
---@class moonpost.Command
---@field define? fun(parser: any) Adds to its argparse parser. Without it, `run` gets the words unparsed.
---@field prepare? fun(words: string[]): string[] Rewrites the words before they are parsed.
---@field run fun(loop: moonpost.Loop, args: table): integer?

---Each is the module `moonpost.cli.<name>`, loaded only when it is used.
local COMMANDS = {
  { "new", "Start an app, with a handler and its specs" },
  { "dev", "Run a worker that reloads on save, on private servers if no URLs are set" },
  { "run", "Run a worker" },
  { "send", "Send a message, or one for each line of standard input" },
  { "exec", "Run a Lua script with the whole API" },
  { "status", "Show the queues, the outbox, the failures and the workers" },
  { "failed", "List, show, replay, undo or discard failed messages" },
  { "waiting", "List, show, wake or cancel the messages that sleep, wait for an event or gather" },
  { "reload", "Make every worker load the app again, at once or as a canary" },
  { "rollback", "Return every worker to the release before, without touching files" },
  { "pause", "Stop consumers from starting messages, on every worker" },
  { "resume", "Let paused consumers go on" },
  { "keys", "List the keys that wait and the messages that defer, or let a held key go on" },
  { "timers", "List, pause, resume or run timers" },
  { "trace", "Tell what is known of a message" },
  { "doctor", "Check the servers, the topology and the workers, and say what to mend" },
  { "validate", "Check app.lua and what it requires" },
  { "declare", "Create the app's exchanges, queues and bindings" },
  { "schema", "Print the SQL that creates the message tables, or run it" },
  { "test", "Run the app's specs with busted" },
  { "completion", "Print the completion script for bash, zsh or fish" },
  { "manual", "Print the man page, in roff" },
}

local cli = {}

---@return string
local function overview()
  local lines = {
    "Usage: moonpost COMMAND [OPTION...]",
    "",
    "Reliable messaging on RabbitMQ and Redis, with handlers in Lua.",
    "",
  }
  for _, command in ipairs(COMMANDS) do
    lines[#lines + 1] = ("  %-12s%s"):format(command[1], command[2])
  end
  lines[#lines + 1] = "\n`moonpost COMMAND --help` describes a command, and `moonpost --version` prints the version.\n"
  return table.concat(lines, "\n")
end

---The module of a command, and its parser if it has one.
---@param name string
---@return moonpost.Command
---@return any parser
function cli.find(name)
  local summaries = {}
  for _, command in ipairs(COMMANDS) do
    summaries[command[1]] = command[2]
  end
  if not summaries[name] then
    errors.raise("usage", "unknown command %s (%s)", text.quote(name), text.suggest(name, summaries))
  end
  local command = require("moonpost.cli." .. name)
  if not command.define then
    return command, nil
  end
  local parser = argparse("moonpost " .. name, summaries[name] .. "."):help_max_width(100)
  command.define(parser)
  return command, parser
end

---`--app` and `--json` may come before the command.
---@param words string[]
---@return string? name
---@return string[] rest
local function split(words)
  local index, rest = 1, table.move(words, 1, #words, 1, {})
  while words[index] and (words[index] == "--json" or words[index]:match "^[^=]*" == "--app") do
    index = index + (words[index] == "--app" and 2 or 1)
  end
  return words[index] and table.remove(rest, index), rest
end

---An id such as -4711 looks like an option. The advice is a spelling that has been seen to parse.
---@param parser any
---@param words string[]
---@return string? advice
local function dash_advice(parser, words)
  for index, word in ipairs(words) do
    if word:find "^%-%d" or word:find "^%-[^-]." then
      local others = table.move(words, index + 1, #words, index, table.move(words, 1, index - 1, 1, {}))
      local joined, before = table.move(others, 1, #others, 1, {}), words[index - 1] or ""
      joined[math.max(index - 1, 1)] = before .. "=" .. word
      table.move({ "--", word }, 1, 2, #others + 1, others)
      if before:find "^%-%-." and parser:pparse(joined) then
        return ("%s was taken for an option (write `%s=%s`)"):format(text.quote(word), before, word)
      elseif parser:pparse(others) then
        return ("%s was taken for an option (give it last, as `-- %s`)"):format(text.quote(word), word)
      end
    end
  end
end

---@param loop moonpost.Loop
---@param words string[]
---@return integer? status
local function dispatch(loop, words)
  local name, rest = split(words)
  if name == "help" and rest[1] then
    name, rest = rest[1], { "--help" }
  end
  if not name then
    io.stderr:write(overview())
    return 2
  elseif name == "--help" or name == "-h" or name == "help" then
    io.stdout:write(overview())
    return 0
  elseif name == "--version" or name == "-V" or name == "version" then
    io.stdout:write("moonpost ", loop.host.system.version, "\n")
    return 0
  end
  local command, parser = cli.find(name)
  if not parser then
    return command.run(loop, rest)
  end
  local parsed, args = parser:pparse(command.prepare and command.prepare(rest) or rest)
  if not parsed then
    local advice = args:find "^unknown option" and dash_advice(parser, rest)
    errors.raise("usage", "%s", advice or ("%s (see `moonpost %s --help`)"):format(args, name))
  end
  return command.run(loop, args)
end

cli.COMMANDS = COMMANDS

---@param host moonpost.Host
---@param words string[] The program's arguments.
---@return integer status 0 done, 1 failed, 2 wrong usage.
function cli.main(host, words)
  local loop = task.loop(host)
  return loop:run(function()
    local ok, result = xpcall(function()
      local status = dispatch(loop, words)
      output.flush()
      return status
    end, function(err)
      return errors.is(err) and err or errors.new("internal", debug.traceback(tostring(err), 2))
    end)
    if ok then
      return result or 0
    end
    ---@cast result any
    for line in result.message:gmatch "[^\n]+" do
      host.log("moonpost: " .. text.line(line) .. "\n")
    end
    return result.code == "usage" and 2 or 1
  end)
end

return cli
