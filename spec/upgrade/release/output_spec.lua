-- Both versions take the same tour of the commands and the HTTP API. Each field of the release's must still be there.

local Shop = require "spec.upgrade.shop"
local admin = require "spec.support.admin"
local builds = require "spec.upgrade.builds"
local databases = require "spec.support.databases"
local leftovers = require "spec.upgrade.leftovers"
local native = require "moonpost.native"
local support = require "spec.support"

local json = native.json

local COMMANDS = {
  "validate",
  "declare",
  "schema",
  "schema --apply",
  "new fresh",
  "status",
  "doctor",
  "failed list",
  "failed show rejected rejected-bytes uncertain-rerun miswritten stray unanswered-late",
  "trace done",
  "trace rejected",
  "trace uncertain-rerun",
  "trace distant",
  "trace bounced",
  "trace half-receipted",
  "trace unheard-of",
  "send order {} --id one",
  "send order {} --delay 1h",
  "send order",
  "pause late",
  "resume audit",
  "reload",
  "failed replay --all --dry-run",
  "failed replay uncertain-happened",
  "failed replay rejected-replaying",
  "failed discard miswritten",
}

-- REF stands for a failure record's reference.
local REQUESTS = {
  "GET /healthz",
  "GET /readyz",
  "GET /api/overview",
  "GET /api/history",
  "GET /api/causes",
  "GET /api/failures",
  "GET /api/failures?consumer=bank&limit=1",
  "GET /api/failures?status=success",
  "GET /api/failures/REF",
  "GET /api/failures/REF/body",
  "GET /api/trace?id=rejected",
  "GET /api/trace?id=half-receipted",
  "GET /api/delayed",
  "DELETE /api/delayed?route=order&id=distant",
  "DELETE /api/delayed?route=order&id=unheard-of",
  "POST /api/send/order {}",
  "POST /api/send/order?wait=confirm&header=tenant=acme {}",
  "POST /api/send/order {oops",
  "POST /api/send/unheard-of {}",
  "POST /api/consumers/late/pause",
  "POST /api/consumers/audit/resume",
  "POST /api/reload",
  "GET /api/reload",
  "GET /api/unheard-of",
}

-- Adds a line for each field, such as ".consumers[].name is a string". The items of a list count as one.
local function add_fields(lines, path, value)
  local list = type(value) == "table" and json.encode(value, 255):find "^%["
  lines[("%s is a %s"):format(path, list and "list" or type(value))] = true
  for key, item in pairs(type(value) == "table" and value or {}) do
    add_fields(lines, path .. (list and "[]" or "." .. key), item)
  end
end

local function tour_commands(shop, lines)
  for _, command in ipairs(COMMANDS) do
    local words = {}
    for word in (command .. " --json"):gmatch "%S+" do
      words[#words + 1] = word
    end
    words[#words + 1] = { input = "{}\nno JSON\n" }
    local result = shop.app:run(table.unpack(words))
    lines[("`%s` exits with %d"):format(command, result.status)] = true
    add_fields(lines, "`" .. command .. "` ", assert(json.decode(result.stdout), command .. ": " .. result.stderr))
  end
end

local function tour_http(url, lines)
  local function call(title, method, path, body)
    local status, reply, headers = admin.http(method, url .. path, body)
    lines[("%s answers %d, %s"):format(title, status, headers["content-type"])] = true
    add_fields(lines, title .. " ", reply)
    return reply
  end
  local function get(path)
    return (select(2, admin.http("GET", url .. path)))
  end
  support.eventually(function()
    local last = table.remove(get("/api/history").samples)
    return last.ready and last.outbox
  end, "a sample of both servers")
  local ref = get("/api/failures?q=rejected").failures[1].ref
  for _, request in ipairs(REQUESTS) do
    local method, path, body = request:match "^(%S+) (%S+) ?(.*)$"
    call(request, method, path:gsub("REF", { REF = native.url_encode(ref) }), body ~= "" and body or nil)
  end

  -- This job is refused its one record, so that it has every field.
  local order = json.encode { action = "replay", q = "uncertain-rerun" }
  local job = "/api/jobs/" .. call("POST /api/jobs", "POST", "/api/jobs", order).id
  support.eventually(function()
    return get(job).state == "finished"
  end, "the job to end")
  call("GET /api/jobs", "GET", "/api/jobs")
  call("GET /api/jobs/ID", "GET", job)
  call("DELETE /api/jobs/ID", "DELETE", job)

  for line in get("/metrics"):gmatch "[^\n]+" do
    local name, labels = line:match "^([%w_]+)(%b{})"
    lines[line:match "^# TYPE .*" or "/metrics"] = true
    for label in (labels or ""):gmatch '([%w_]+)="' do
      lines[("%s has the label %s"):format(name, label)] = true
    end
  end
end

-- Gives the set of lines that describe one version's output.
local function tour(choose)
  local shop, lines = Shop.new(databases.new "postgres", { MOONPOST_ADMIN = "127.0.0.1:0" }), {}
  shop.app = choose(shop.app)
  local url = leftovers.settled(shop):await "the dashboard is at (http://[^/]+)/"
  -- Some fields are there only while an outbox record, a receipt or a pause is, so each of those is made to last.
  shop:send("bounced", "bounced")
  shop:send("shared", "half-receipted")
  support.eventually(function()
    local paused = shop.app:json("status", "--json").workers[1].consumers.late.waiting
    return paused and shop.app:json("trace", "half-receipted", "--json").receipts[1]
  end, "a receipt, and the worker's report")
  tour_commands(shop, lines)
  tour_http(url, lines)
  return lines
end

describe("the commands' JSON, the HTTP replies and the metrics", function()
  it("keep each field that they had in the release, with its type and status", function()
    local before, gone = tour(builds.release), {}
    local after = tour(function(app)
      return app
    end)
    for line in pairs(before) do
      gone[#gone + 1] = not after[line] and line or nil
    end
    table.sort(gone)
    assert.is_true(before["`status` .consumers[].name is a string"], "the tour saw nothing")
    assert(not gone[1], "these were true of the release, and are not now:\n" .. table.concat(gone, "\n"))
  end)
end)
