-- The charts' history, in partition 0: the last hour closely, and the last day by the minute. That is at most 3,840
-- samples, however many workers add to it.

local errors = require "moonpost.errors"
local json = require("moonpost.native").json

local HOUR, DAY = 3600, 86400

---The whole app at one time. The first four count up; a field is absent while its server is away.
---@class moonpost.Sample
---@field at number By Redis's clock.
---@field sent? integer
---@field done? integer
---@field retried? integer
---@field failed? integer
---@field outbox? integer
---@field ready? integer
---@field retrying? integer

local history = { CLOSEST_SECONDS = 1.5 }

---@param seconds number
---@return string
local function score(seconds)
  return ("%.0f"):format(seconds * 1000)
end

---A sample that Redis does not take leaves a gap in the charts, and nothing more.
---@param ledger moonpost.Ledger
---@param sample moonpost.Sample
---@param deadline number
function history.add(ledger, sample, deadline)
  local series = { "history", score(history.CLOSEST_SECONDS), score(HOUR), "history:day", score(60), score(DAY) }
  local encoded = assert(json.encode(sample))
  ledger:send(ledger:command("history_add", 0, encoded, score(sample.at), table.unpack(series)), deadline)
end

---@param ledger moonpost.Ledger
---@param since number
---@param deadline number
---@return moonpost.Sample[] later Oldest first.
function history.read(ledger, since, deadline)
  local function range(key, before)
    local command = { "ZRANGEBYSCORE", ledger:prefix(0) .. key, "(" .. score(since), before }
    return json.decode("[" .. table.concat(errors.check(ledger:send(command, deadline)), ",") .. "]")
  end
  local close = range("history", "+inf")
  local samples = range("history:day", close[1] and "(" .. score(close[1].at) or "+inf")
  return table.move(close, 1, #close, #samples + 1, samples)
end

return history
