-- How commands show their results: JSON, aligned tables, and a progress line.

local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local text = require "moonpost.text"

local PROGRESS_SECONDS, EPIPE = 0.2, 32

local output = {}

---Raises if the output cannot be written, unless its reader has merely left, as `head` does.
---@return boolean wanted Whether anybody still reads.
function output.flush()
  local flushed, reason, code = io.stdout:flush()
  if not flushed and code ~= EPIPE then
    errors.raise("failed", "standard output cannot be written: %s", reason)
  end
  return flushed ~= nil
end

---@param value any
function output.json(value)
  io.stdout:write(assert(json.encode(value, 255)), "\n")
end

---Writes an array as its elements come.
---@generic T
---@param each fun(): T?
---@param convert fun(one: T): table
function output.json_list(each, convert)
  local first = each()
  io.stdout:write("[", first and assert(json.encode(convert(first), 255)) or "")
  for one in first and each or function() end do
    io.stdout:write(",\n", assert(json.encode(convert(one), 255)))
  end
  io.stdout:write "]\n"
end

---@param format string
---@param ... any Strings are shown as text, whatever bytes they hold.
function output.line(format, ...)
  io.stdout:write(text.line(format:format(...)), "\n")
end

---@param count integer
---@param noun string
---@return string
function output.count(count, noun)
  return ("%d %s%s"):format(count, noun, count == 1 and "" or "s")
end

---@param time number Unix seconds.
---@return string
function output.time(time)
  return os.date("%Y-%m-%d %H:%M:%S", math.floor(time)) --[[@as string]]
end

---@param seconds number
---@return string span In its largest unit, rounded down.
function output.span(seconds)
  for _, unit in ipairs { { 86400, "d" }, { 3600, "h" }, { 60, "m" } } do
    if seconds >= unit[1] then
      return math.floor(seconds / unit[1]) .. unit[2]
    end
  end
  return math.floor(math.max(0, seconds)) .. "s"
end

---@param cell string
---@return integer columns East Asian characters take two.
local function width(cell)
  local columns = 0
  for _, code in utf8.codes(cell) do
    local wide = (code >= 0x2E80 and code <= 0xD7A3) or (code >= 0xFF01 and code <= 0xFF60) or code >= 0x1F300
    columns = columns + (wide and 2 or 1)
  end
  return columns
end

---@param rows any[][] The first is the heading.
function output.table(rows)
  local widths, cells = {}, {}
  for index, row in ipairs(rows) do
    cells[index] = {}
    for column, value in ipairs(row) do
      cells[index][column] = text.line(tostring(value))
      widths[column] = math.max(widths[column] or 0, width(cells[index][column]))
    end
  end
  for _, row in ipairs(cells) do
    for column = 1, #row - 1 do
      row[column] = row[column] .. (" "):rep(widths[column] - width(row[column]))
    end
    io.stdout:write((table.concat(row, "  "):gsub(" +$", "")), "\n")
  end
end

---@param answers moonpost.ReloadAnswer[]
---@param silent string[]
function output.releases(answers, silent)
  for _, id in ipairs(silent) do
    output.line("%s fell silent before it answered; if it is only frozen, it follows when it wakes", id)
  end
  for _, answer in ipairs(answers) do
    output.line(answer.ok and "%s runs release %s" or "%s still runs release %s:", answer.worker, answer.release)
    for line in (answer.error or ""):gmatch "[^\n]+" do
      output.line("  %s", line)
    end
  end
end

---@class moonpost.Progress
---@field done integer The caller adds to it.
---@field total? integer

---Shows a count on a terminal until it is closed. Keep it in a `<close>` variable.
---@param loop moonpost.Loop
---@param verb string
---@return moonpost.Progress
function output.progress(loop, verb)
  local progress, started, shown = { done = 0 }, loop.now(), false
  local timer
  local function show()
    local total = progress.total and (" of %d"):format(progress.total) or ""
    local rate = progress.done / (loop.now() - started)
    loop.host.log(("\r\27[K%s %d%s (%.0f a second)"):format(verb, progress.done, total, rate))
    timer, shown = loop:after(PROGRESS_SECONDS, show), true
  end
  timer = loop.host.system.isatty(2) and loop:after(PROGRESS_SECONDS, show) or nil
  return setmetatable(progress, {
    __close = function()
      if timer then
        timer:cancel()
      end
      if shown then
        loop.host.log "\r\27[K"
      end
    end,
  })
end

return output
