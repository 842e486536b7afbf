-- `moonpost reload --canary`, and the table of a canary that `moonpost status` shows too.

local canary = require "moonpost.operations.canary"
local common = require "moonpost.cli.common"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local output = require "moonpost.cli.output"

-- A terminal's table is drawn over. Any other output gets a line now and then.
local REDRAW_SECONDS, LINE_SECONDS = 1, 10

local cli = {}

---@param side moonpost.SideCounts
---@return integer attempts
---@return string failures
---@return string time
local function cells(side)
  if side.attempts == 0 then
    return 0, "-", "-"
  end
  local failures = ("%d (%.1f%%)"):format(side.failures, 100 * side.failures / side.attempts)
  return side.attempts, failures, ("%.1fms"):format(1000 * side.seconds / side.attempts)
end

---@param side moonpost.SideCounts
---@return string
local function in_words(side)
  return (side.attempts > 0 and "%d attempts, %s failed, %s each" or "%d attempts"):format(cells(side))
end

---@param summary moonpost.CanarySummary
---@return string
local function progress(summary)
  return ("%ds of %s"):format(math.floor(math.min(summary.elapsed, summary.seconds)), duration.format(summary.seconds))
end

---@param summary moonpost.CanarySummary
---@return integer lines
function cli.show(summary)
  local old, new = summary.old.release, summary.new.release
  local against = old == new and "itself, since no file has changed" or old
  output.line("Canary %s against %s: %g%% of attempts, %s", new, against, 100 * summary.share, progress(summary))
  local rows = { { "CONSUMER", "OLD ATTEMPTS", "FAILURES", "MEAN TIME", "NEW ATTEMPTS", "FAILURES", "MEAN TIME" } }
  for index = 1, #summary.consumers + (#summary.consumers == 1 and 0 or 1) do
    local sides = summary.consumers[index] or summary ---@type any
    local row = { sides.name or "in all", cells(sides.old) }
    rows[index + 1] = table.move({ cells(sides.new) }, 1, 3, 5, row)
  end
  output.table(rows)
  return #rows + 1
end

---@param loop moonpost.Loop
---@return fun(summary: moonpost.CanarySummary, last: boolean?)
local function display(loop)
  local terminal, due, drawn = loop.host.system.isatty(1), 0, 0
  return function(summary, last)
    if not last and loop.now() < due then
      return
    elseif terminal or last then
      -- Without wrapping, each row takes one line, however narrow the terminal is.
      local redraw = terminal and not last
      io.stdout:write(drawn > 0 and ("\r\27[%dA\27[J"):format(drawn) or "", redraw and "\27[?7l" or "")
      drawn = cli.show(summary)
      io.stdout:write(redraw and "\27[?7h" or "")
    else
      output.line("%s: old %s; new %s", progress(summary), in_words(summary.old), in_words(summary.new))
    end
    due = loop.now() + (terminal and REDRAW_SECONDS or LINE_SECONDS)
    output.flush()
  end
end

---@param args table
---@return moonpost.CanaryOptions?
function cli.options(args)
  if not args.canary then
    return args["for"] and errors.raise("usage", "--for is the length of a canary (add --canary 10%%)")
  end
  local seconds, reason = duration.parse(args["for"] or "2m")
  if not seconds or seconds < 1 then
    errors.raise("usage", "--for: %s", reason or "it must be at least 1s")
  end
  return { share = canary.share(args.canary, "--canary"), seconds = seconds, test = args.test }
end

---@param worker moonpost.Worker
---@param options moonpost.CanaryOptions
---@param as_json boolean
---@return integer status
function cli.run(worker, options, as_json)
  local show, interrupted = display(worker.loop), false
  common.on_stop(worker, function()
    interrupted = true
  end)
  function options.interrupted()
    return interrupted
  end
  function options.on_look(summary)
    if not as_json and summary.elapsed > 0.5 then
      show(summary)
    end
  end
  local result = canary.run(worker, options)
  local status = result.outcome == "promoted" and 0 or 1
  for _, answer in ipairs(result.workers) do
    status = answer.ok and status or 1
  end
  if as_json then
    result.workers, result.silent = json.array(result.workers), json.array(result.silent)
    output.json(result)
    return status
  elseif result.summary then
    show(result.summary, true)
  end
  for line in (result.reason and "Dropped: " .. result.reason or "Promoted."):gmatch "[^\n]+" do
    output.line("%s", line)
  end
  output.releases(result.workers, result.silent)
  if result.reason and result.summary and result.summary.old.release ~= result.summary.new.release then
    output.line "A worker that starts will load the new files. Put the old ones back, unless you try again."
  end
  return status
end

return cli
