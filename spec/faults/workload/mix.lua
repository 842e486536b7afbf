-- What becomes of the message with a given number. Most are simply sent and committed.

local function one_in(period, remainder)
  return function(number)
    return number % period == remainder
  end
end

return {
  rejected = one_in(1000, 0),
  retried = one_in(100, 1),
  delayed = one_in(100, 2),
  checked = one_in(100, 3),
  stepped = one_in(100, 4),
  followed = one_in(20, 5),
  -- The rest apply only to a harsh load.
  guarded = one_in(100, 6),
  anonymous = one_in(100, 7),
  slow = one_in(500, 8),
}
