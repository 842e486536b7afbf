-- Ties what a spec starts to the block that started it: one spec, a `describe`, a file or the whole run.

local scope = {}

local function new()
  return { cleanups = {}, evidence = {} }
end

local stack, kept = { new() }, {}

function scope.open()
  stack[#stack + 1] = new()
end

function scope.depth()
  return #stack
end

-- Runs every cleanup of the innermost block, newest first, and then raises what they raised.
function scope.close()
  local cleanups, problems = stack[#stack].cleanups, {}
  while cleanups[1] do
    local ok, err = pcall(table.remove(cleanups))
    problems[#problems + 1] = not ok and tostring(err) or nil
  end
  stack[#stack] = nil
  if problems[1] then
    error(table.concat(problems, "\n"), 0)
  end
end

-- Unlike busted's `finally`, this may be called many times, and in `setup` and `before_each` too.
function scope.cleanup(fn)
  table.insert(stack[#stack].cleanups, fn)
end

-- `read()` gives a text that is shown under the title when a spec fails.
function scope.on_failure(title, read)
  table.insert(stack[#stack].evidence, { title = title, read = read })
end

function scope.evidence()
  local found = {}
  for _, block in ipairs(stack) do
    for _, item in ipairs(block.evidence) do
      found[#found + 1] = { title = item.title, text = item.read() }
    end
  end
  return found
end

-- Calls `make` once in a run, although busted forgets a spec's modules after each file. What it starts ends with the
-- run. A failure is kept too, so that a missing server fails each spec at once.
function scope.once(name, make)
  if not kept[name] then
    stack[#stack + 1] = stack[1]
    kept[name] = { pcall(make) }
    stack[#stack] = nil
  end
  local ok, value = table.unpack(kept[name])
  return ok and value or error(value, 0)
end

return scope
