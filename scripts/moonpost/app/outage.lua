-- Notes when a handler's call meets an outage of RabbitMQ or Redis, so that its attempt is not charged.

local outage = {}

local Watch = {
  __close = function(self)
    local attempt, link = self.attempt, self.link
    if link.trouble or link.troubled_at >= self.started then
      attempt.outage = true
    elseif not self.patient and attempt.worker.loop.now() - self.started > math.min(1, attempt.timeout / 2) then
      attempt.stalled = true
    end
  end,
}

---Keep the result in a `<close>` variable for the length of the call; that also covers a handler that is stopped.
---@param scope moonpost.Scope
---@param link moonpost.Link
---@param patient? boolean The call may rightly take long.
---@return table?
function outage.watch(scope, link, patient)
  local attempt = scope.attempt
  return attempt
    and setmetatable({ attempt = attempt, link = link, patient = patient, started = scope.worker.loop.now() }, Watch)
end

return outage
