-- Arguments: "send", a count and the number of accounts; or the way to handle that many: "plain", "once" or "result".

local moonpost = require "moonpost"

local way, count = arg[1], tonumber(arg[2])
local finished, start, last = 0, nil, nil

function moonpost.state.handle(msg, account)
  start = start or moonpost.clock()
  local function add(tx)
    tx.execute("UPDATE accounts SET n = n + 1 WHERE id = ?", account)
    return way == "result" and { account = account } or nil
  end
  if way == "plain" then
    moonpost.sql.transaction(add)
  else
    msg:transaction("add", add)
  end
  finished, last = finished + 1, moonpost.clock()
end

local taken = 0
for _ = 1, way == "send" and 200 or 0 do
  moonpost.spawn(function()
    while taken < count do
      taken = taken + 1
      moonpost.send("job", { n = taken % tonumber(arg[3]) + 1 }, { wait = "confirm" })
      finished = finished + 1
    end
  end)
end
while finished < count do
  moonpost.sleep "10ms"
end
print(moonpost.json.encode { seconds = start and last - start or 0 })
