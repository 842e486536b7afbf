-- Writes COUNT done marks with the ledger's own commit, and no messages.

local digest = require("moonpost.native").digest
local ledger = require("moonpost.app.guard").scope().worker.ledger

local BATCH, DAY = 500, 86400000

for first = 1, math.tointeger(tonumber((...))), BATCH do
  local command = ledger:command("commit", 0, "work1", DAY, BATCH)
  for n = first, first + BATCH - 1 do
    command[#command + 1] = digest(tostring(n))
  end
  table.move({ 0, 0 }, 1, 2, #command + 1, command) -- None is a workflow, and none has staged anything.
  ledger:send(command)
end
