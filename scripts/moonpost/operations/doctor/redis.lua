-- Checks that Redis is there, and set up to keep what it acknowledges.

local Findings = require "moonpost.operations.doctor.findings"
local endpoints = require "moonpost.clients.endpoints"

local ASK_SECONDS, NEARLY_FULL = 3, 0.9

local redis = {}

---@param findings moonpost.Findings
---@param info table<string, string>
---@param name string What to call this server.
local function judge(findings, info, name)
  findings:version(
    info.server_name == "valkey" and "Valkey" or "Redis",
    info.valkey_version or info.redis_version,
    7,
    0
  )
  if info.aof_enabled == "1" then
    findings:add("ok", "persistence", name .. " has an append-only file")
  elseif info.aof_enabled then
    local message = name
      .. " has no append-only file, so its persistence is snapshots at best: a restart loses "
      .. "accepted messages and done marks"
    findings:add("warn", "persistence", message, "set `appendonly yes`")
  end
  local policy, limit = info.maxmemory_policy, tonumber(info.maxmemory) or 0
  if policy and policy ~= "noeviction" then
    local message = ("%s has the eviction policy %s: when full it can evict accepted messages or done marks"):format(
      name,
      policy
    )
    findings:add(limit > 0 and "fail" or "warn", "eviction", message, "set `maxmemory-policy noeviction`")
  elseif policy then
    findings:add("ok", "eviction", name .. " evicts nothing")
  end
  if limit > 0 and (tonumber(info.used_memory) or 0) > NEARLY_FULL * limit then
    local message = ("%s uses %s of its %s, and sends wait when it is full"):format(
      name,
      info.used_memory_human,
      info.maxmemory_human
    )
    findings:add("warn", "memory", message, "raise `maxmemory`, shorten `dedupe`, or discard old failures")
  end
end

---What a worker also warns of when it starts.
---@param worker moonpost.Worker
---@param findings? moonpost.Findings
---@return moonpost.Findings
function redis.durability(worker, findings)
  local ledger = worker.ledger
  findings = findings or Findings.new()
  for _, node in ipairs(ledger.redis.nodes:primaries(ASK_SECONDS)) do
    local info, err = ledger:info(node, worker.loop.now() + ASK_SECONDS)
    if info then
      judge(findings, info, node.endpoint and "Redis at " .. endpoints.label(node.endpoint) or "Redis")
    else
      local message = "Redis's persistence and eviction settings cannot be read: " .. tostring(err)
      findings:add("note", "persistence", message, "allow INFO for this user, or check both by hand")
    end
  end
  return findings
end

---@param worker moonpost.Worker
---@param findings moonpost.Findings
---@return boolean usable
function redis.examine(worker, findings)
  local opened, err = worker.ledger:open(worker.loop.now() + ASK_SECONDS, true)
  if err then
    local advice = err.replica and "name the primary, or its sentinels, in MOONPOST_REDIS_URL"
      or err.code == "unavailable" and "start Redis, or correct MOONPOST_REDIS_URL"
      or "correct MOONPOST_REDIS_URL or app.lua, as the message says"
    findings:add("fail", "connection", err.message, advice)
  else
    findings:add("ok", "connection", "Redis takes our login and our scripts")
    redis.durability(worker, findings)
  end
  return opened == true
end

return redis
