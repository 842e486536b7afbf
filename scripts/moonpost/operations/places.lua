-- Counts each of a consumer's messages in exactly one place, for `status` and the dashboard's tiles.

local places = {}

-- In the order in which a message passes them.
places.NAMES = { "ready", "parked", "held", "running", "retrying", "waiting", "woken" }

---A count that cannot be known is absent.
---@class moonpost.Places
---@field ready? integer In the consumer's queue.
---@field parked? integer In its keys' lines, and neither failed, waiting nor in a worker's hand.
---@field held? integer In a worker's hand, and not running.
---@field running? integer
---@field retrying? integer Waiting for another attempt, outside a line.
---@field waiting? integer Asleep, or waiting for an event or a gather's items.
---@field woken? integer Past a wait and outside a line, and waiting for a worker or for another attempt.

---The workers' reports are up to a second older than the servers' counts, so a difference can fall below zero.
---@param consumer moonpost.ConsumerStatus
---@param seen moonpost.Overview
---@param keyed? boolean Its workflows keep their places in their keys' lines.
---@return moonpost.Places
function places.of(consumer, seen, keyed)
  -- A message that holds its key is counted as a failure.
  local held, parked = consumer.held, consumer.parked and consumer.parked - consumer.held_keys
  local waiting, woken = seen.workflows and 0, seen.workflows and 0
  for _, own in ipairs(seen.workflows or {}) do
    if own.consumer == consumer.name then
      waiting, woken = own.waiting, keyed and 0 or own.woken
      parked = parked and parked - (keyed and own.waiting or 0)
    end
  end
  for _, report in ipairs(seen.workers) do
    local own = report.consumers[consumer.name]
    if own then
      held = held and own.held and held - own.running -- A worker of 0.1 does not say what it holds.
      parked = parked and parked - (own.from_lines or 0)
      woken = woken and woken - (own.from_records or 0)
    end
  end
  return {
    ready = consumer.ready,
    parked = parked and math.max(0, parked),
    held = held and math.max(0, held),
    running = consumer.running,
    retrying = consumer.retrying,
    waiting = waiting,
    woken = woken and math.max(0, woken),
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
