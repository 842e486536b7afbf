-- Turns a Redis socket of either realm into `call(command, ...)`, which gives an error reply as `{ err = text }`.

return function(connect)
  local peer = connect "redis"
  assert(peer:event()[1] == "open")
  local function receive()
    local event = peer:event()
    assert(event[1] ~= "closed", event[2])
    return event[1] == "error" and { err = event[2] } or event[2]
  end
  local function call(...)
    peer.socket:send { ... }
    return receive()
  end
  return call, peer.socket, receive
end
