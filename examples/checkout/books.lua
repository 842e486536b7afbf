-- Stands for a warehouse and a bank. Like real ones, it takes an idempotency key, and a repeated call does nothing.

local moonpost = require "moonpost"

local MOVE = [[
if redis.call("SET", KEYS[1], 1, "NX", "EX", 30 * 86400) then
  redis.call("HINCRBY", KEYS[2], ARGV[1], -ARGV[3])
  redis.call("HINCRBY", KEYS[2], ARGV[2], ARGV[3])
end
]]

local books = {}

---@param key string
---@param book "stock"|"money"
---@param from string
---@param to string
---@param amount integer
function books.move(key, book, from, to, amount)
  moonpost.redis.call("EVAL", MOVE, 2, "{books}:call:" .. key, "{books}:" .. book, from, to, amount)
end

return books
