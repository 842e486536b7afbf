-- `moonpost test`: busted, run as a task so that specs may wait. A few flags are its own, and steer simulations.

local Postgres = require "moonpost.cli.servers.postgres"
local errors = require "moonpost.errors"
local output = require "moonpost.cli.output"
local sql_server = require "moonpost.testing.sql.server"
local text = require "moonpost.text"

local BAR_WIDTH, BAR_SECONDS = 30, 0.2
local LEAST = { ["--simulate"] = 1, ["--first-seed"] = 0, ["--replay"] = 0 }
local HELP = [[
Usage: moonpost test [FLAG...] [PATH...]

Run the app's specs with busted. Each PATH is a spec, or a folder of them.

Flags for the specs that call simulation.run:
  --simulate N      Run N seeds of each, in place of its own
  --first-seed S    With --simulate, begin at seed S and not at 1
  --replay S        Run seed S alone, and print its whole trace

--app FILE runs the specs in that file's folder, and --json reports as JSON. All other flags are busted's:
]]

---@param words string[]
---@return table<string, integer> flags Ours.
---@return string[] rest
local function split(words)
  local flags, rest, index = {}, {}, 1
  while words[index] and words[index] ~= "--" do
    local name, value = words[index]:match "^([^=]*)=(.*)$"
    name = name or words[index]
    if LEAST[name] then
      index, value = value and index or index + 1, value or words[index + 1] or ""
      flags[name] = #value < 16 and value:find "^%d+$" and math.tointeger(tonumber(value)) or -1
      if flags[name] < LEAST[name] then
        errors.raise("usage", "%s takes a whole number from %d up, not %s", name, LEAST[name], text.quote(value))
      end
    elseif name == "--app" then
      index, value = value and index or index + 1, value or words[index + 1]
      value = value or errors.raise("usage", "--app takes the path of app.lua")
      rest[#rest + 1] = "--directory=" .. (value:find "%.lua$" and (value:match "^(.*/)" or ".") or value)
    else
      rest[#rest + 1] = words[index] == "--json" and "--output=json" or words[index]
    end
    index = index + 1
  end
  if flags["--replay"] and flags["--simulate"] then
    errors.raise("usage", "--replay runs one seed, so it cannot go with --simulate")
  elseif flags["--first-seed"] and not flags["--simulate"] then
    errors.raise("usage", "--first-seed needs --simulate N (to run one seed, try --replay)")
  end
  return flags, table.move(words, index, #words, #rest + 1, rest)
end

---@param words string[]
---@return boolean
local function asks_for_help(words)
  for _, word in ipairs(words) do
    if word == "--help" or word == "-h" then
      return true
    end
  end
  return false
end

---busted gives its usage only as an error.
---@return string
local function busted_flags()
  local parser = require "busted.modules.cli" { standalone = false }
  parser:set_name "busted"
  local _, usage = parser:parse { "--help" }
  return (usage:match "OPTIONS: *\n(.*)\n" or usage) .. "\n"
end

---A simulation never lets the loop run, so the bar is drawn between seeds and not by a timer.
---@param host moonpost.Host
---@return fun(done: integer, total: integer, counts: table<string, integer>?)
local function progress_bar(host)
  local terminal, started, drawn = host.system.isatty(2), 0, 0
  return function(done, total, counts)
    local now = host.now()
    started = done == 0 and now or started
    if terminal and (done == 0 or now - drawn >= BAR_SECONDS) then
      local filled, left = BAR_WIDTH * done // total, (now - started) * (total - done) / math.max(done, 1)
      local bar = ("#"):rep(filled) .. ("-"):rep(BAR_WIDTH - filled)
      io.stderr:write(("\r\27[K[%s] %d of %d seeds, %s left"):format(bar, done, total, output.span(left)))
      drawn = now
    end
    if terminal and done == total then
      io.stderr:write "\r\27[K"
    end
    if counts then
      local parts = {}
      for _, name in ipairs(text.keys(counts)) do
        parts[#parts + 1] = ("%s %d"):format(name, counts[name])
      end
      output.line("%s held in %.1fs: %s", output.count(total, "seed"), now - started, table.concat(parts, ", "))
    end
  end
end

---@param host moonpost.Host
---@param flags table<string, integer>
---@return moonpost.simulation.Order
local function order_of(host, flags)
  if flags["--simulate"] then
    return { first = flags["--first-seed"] or 1, count = flags["--simulate"], progress = progress_bar(host) }
  end
  local function show(seed, lines)
    io.stdout:write(("seed %d:\n"):format(seed), table.concat(lines, "\n"), "\n")
  end
  return { first = flags["--replay"], count = 1, show = show }
end

---@param loop moonpost.Loop
---@return fun(): string url Starts a PostgreSQL when it is first called, which ends with the run.
local function private_database(loop)
  local server, err
  return function()
    if not server then
      local files = loop.host.files
      local folder, reason = files.temporary_folder "moonpost-postgres"
      folder = folder or errors.raise("unavailable", "cannot make a folder for PostgreSQL: %s (check TMPDIR)", reason)
      server = Postgres.new(loop, { folder = folder, config = { "fsync = off", "deadlock_timeout = 50ms" } })
      require("busted").subscribe({ "exit" }, function()
        server:kill()
        files.remove(folder)
        return nil, true
      end)
      err = select(2, server:start())
    end
    return errors.check(not err and server.url or nil, err)
  end
end

---@type moonpost.Command
return {
  run = function(loop, words)
    local flags, rest = split(words)
    local found, runner = pcall(require, "busted.runner")
    if not found then
      errors.raise("missing", "busted is not installed for Lua 5.4 (on Debian: apt-get install lua-busted)")
    elseif asks_for_help(rest) then
      io.stdout:write(HELP, busted_flags())
      return 0
    end
    local order = next(flags) and order_of(loop.host, flags)
    if order then
      require("moonpost.simulation").order = order
      -- A seed leaves nothing but garbage, and the heap is small.
      collectgarbage("incremental", 400, 400)
    end
    sql_server.private = private_database(loop)
    rest[0] = "moonpost test"
    _G.arg = rest
    runner { standalone = false }
    if order and not order.taken then
      errors.raise("missing", 'no spec called `require("moonpost.simulation").run { ... }`, so no seed was run')
    end
    return 0
  end,
}
