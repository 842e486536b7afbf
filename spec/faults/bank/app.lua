-- Moves money for each row of a message table. Neither table has a key that would stop a repeat.

return {
  name = "$APP",
  tables = { transfers = { poll = "200ms" } },
  inbox = {},
  routes = { transfer = { exchange = "$APP" }, moved = { exchange = "$APP" } },
  consumers = {
    move = {
      exchange = "$APP",
      bind = "transfer",
      lease = "2s",
      timeout = "5s",
      crashes = 100,
      retry = { "1s", "1s", "1s", "5s", "5s" },
      handler = function(msg)
        local transfer = msg.data
        msg:transaction("move", function(tx)
          tx.execute("UPDATE accounts SET cents = cents - ? WHERE id = ?", transfer.cents, transfer.from)
          tx.execute("UPDATE accounts SET cents = cents + ? WHERE id = ?", transfer.cents, transfer.to)
          if msg.attempt > 1 then
            tx.execute("INSERT INTO charged VALUES (?)", transfer.number)
          end
          if transfer.followed then
            msg:send("moved", { number = transfer.number })
          end
        end)
      end,
    },
    audit = {
      exchange = "$APP",
      bind = "moved",
      lease = "2s",
      crashes = 100,
      handler = function(msg)
        msg:transaction("note", function(tx)
          tx.execute("INSERT INTO audit VALUES (?)", msg.data.number)
        end)
      end,
    },
  },
}
