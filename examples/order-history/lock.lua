-- `moonpost exec lock.lua ORDER on` makes that order's handler fail, and `off` ends that.

local moonpost = require "moonpost"

local order, state = ...
assert(state == "on" or state == "off", "usage: moonpost exec lock.lua ORDER on|off")
moonpost.redis.call(state == "on" and "SADD" or "SREM", "history:locked", order)
