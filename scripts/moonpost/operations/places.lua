-- Counts each of a consumer's messages in exactly one place, for `status` and the dashboard's tiles.

local places = {}

-- In the order in which a message passes them.
places.NAMES = { "ready", "parked", "held", "running", "retrying" }

---A count that cannot be known is absent.
---@class moonpost.Places
---@field ready? integer In the consumer's queue.
---@field parked? integer In its keys' lines, and neither failed nor in a worker's hand.
---@field held? integer In a worker's hand, and not running.
---@field running? integer
---@field retrying? integer Waiting for another attempt, outside a line.

---The workers' reports are up to a second older than the servers' counts, so a difference can fall below zero.
---@param consumer moonpost.ConsumerStatus
---@param reports moonpost.WorkerReport[]
---@return moonpost.Places
function places.of(consumer, reports)
  -- A message that holds its key is counted as a failure.
  local held, parked = consumer.held, consumer.parked and consumer.parked - consumer.held_keys
  for _, report in ipairs(reports) do
    local own = report.consumers[consumer.name]
    if own then
      held = held and own.held and held - own.running -- A worker of 0.1 does not say what it holds.
      parked = parked and parked - (own.from_lines or 0)
    end
  end
  return {
    ready = consumer.ready,
    parked = parked and math.max(0, parked),
    held = held and math.max(0, held),
    running = consumer.running,
    retrying = consumer.retrying,
  }
end

---One unknown part makes a sum unknown.
---@param consumers moonpost.ConsumerStatus[]
---@return moonpost.Places
function places.total(consumers)
  local total = {}
  for _, name in ipairs(places.NAMES) do
    total[name] = 0
    for _, consumer in ipairs(consumers) do
      local count = consumer.places[name]
      total[name] = total[name] and count and total[name] + count
    end
  end
  return total
end

return places
