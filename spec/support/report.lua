-- Busted's output: a line for each file, each failure in full as it happens, and then `N passed, N failed`.

local EVIDENCE_LINES, LINE_BYTES = 40, 400

local function say(format, ...)
  io.stdout:write(format:format(...), "\n"):flush()
end

local function indented(text, last)
  local lines = {}
  for line in text:gmatch "[^\n]+" do
    lines[#lines + 1] = "    " .. (last and line:sub(1, LINE_BYTES) or line)
  end
  return table.concat(lines, "\n", math.max(1, #lines - (last or #lines) + 1))
end

return function(options)
  local busted = require "busted"
  local full_name = require "busted.outputHandlers.base"().getFullName
  local passed, failed, passed_before, failed_before = 0, {}, 0, 0
  -- The spec that ran last. Its cleanup runs after busted has judged it, and may still fail it.
  local spec = {}

  local function fail(name, message, traceback)
    failed[#failed + 1] = name
    say("\nFAILED %s\n%s", name, indented(tostring(message) .. "\n" .. (traceback or "")))
  end

  local function problem(element, message, trace, unexpected)
    local traceback = (unexpected or options.verbose) and trace and trace.traceback
    if element.descriptor ~= "it" and element.descriptor ~= "after_each" or not spec.name then
      return fail(full_name(element), message, traceback)
    elseif spec.failed then
      return say("  and then:\n%s", indented(tostring(message)))
    end
    passed = passed - (spec.passed and 1 or 0)
    spec.failed = true
    fail(spec.name, message, traceback)
  end

  local events = {
    ["test start"] = function(element)
      spec = { name = full_name(element) }
    end,
    ["test end"] = function(element, _, status)
      if status == "success" then
        passed, spec.passed = passed + 1, true
      elseif status == "pending" then
        fail(spec.name, "it is pending, and no spec may be skipped")
      end
      if options.verbose then
        say("  %5.1fs  %s", element.duration or 0, spec.name)
      end
    end,
    ["file end"] = function(file)
      local mark = #failed > failed_before and "FAIL" or "ok"
      if passed > passed_before or #failed > failed_before then
        say("%-4s %s (%d in %.1fs)", mark, file.name, passed - passed_before, file.duration or 0)
      end
      passed_before, failed_before, spec = passed, #failed, {}
    end,
    failure = function(element, _, message, trace)
      problem(element, message, trace, false)
    end,
    error = function(element, _, message, trace)
      problem(element, message, trace, true)
    end,
    evidence = function(items)
      for _, item in ipairs(items) do
        if item.text ~= "" then
          say("  %s:\n%s", item.title, indented(item.text, EVIDENCE_LINES))
        end
      end
    end,
    exit = function()
      for _, name in ipairs(failed) do
        say("failed: %s", name)
      end
      say("%d passed, %d failed", passed, #failed)
    end,
  }

  return {
    subscribe = function()
      for name, handle in pairs(events) do
        busted.subscribe({ name:match "(%a+)", name:match " (%a+)" }, function(...)
          handle(...)
          return nil, true
        end)
      end
    end,
  }
end
