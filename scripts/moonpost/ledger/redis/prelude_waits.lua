-- What the scripts of workflows get as their argument, beside the prelude. ledger/workflows.lua describes the keys.
local ledger = ...
local call, prefix = ledger.call, ledger.prefix

---Takes a message out of the counts of those that wait.
---@param consumer string
---@param state table One that is waiting.
function ledger.uncount(consumer, state)
  if state.events ~= "" then
    ledger.add(prefix .. "waiting:" .. consumer .. ":events", state.events, -1, true)
  end
  ledger.add(prefix .. "totals", "waiting:" .. consumer, -1)
  state.events = ""
end

---Ends a wait, so that its message runs again.
---@param consumer string
---@param digest string
---@param state table One that is waiting.
---@param answer string
function ledger.answer(consumer, digest, state, answer)
  call(
    "HSET",
    prefix .. "notes:" .. consumer .. ":" .. digest,
    "answer",
    "=" .. ledger.whole(ledger.now) .. " " .. answer
  )
  if state.phase == "E" then
    ledger.write("ZREM", prefix .. "waiting:" .. consumer .. ":deadlines", digest)
  end
  ledger.uncount(consumer, state)
  state.phase, state.due = "R", ledger.now
  ledger.save_state(consumer, digest, state)
end

---@param index string A sorted set of times.
---@return number wait Milliseconds until the first, or -1 if there is none.
function ledger.until_first(index)
  local first = tonumber(call("ZRANGE", index, 0, 0, "WITHSCORES")[2])
  return first and math.max(0, first - ledger.now) or -1
end

return ledger
