local moonpost = require "moonpost"

---@param msg moonpost.Message
return function(msg)
  moonpost.log.info "shipping the order"
  msg:write("RPUSH", "shop:shipped", msg.data.id)
end
