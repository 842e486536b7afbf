-- The test kit, `require "moonpost.testing"`: an app's real roles over in-memory servers and a virtual clock.

local Kit = require "moonpost.testing.kit"
local Worker = require "moonpost.worker"
local World = require "moonpost.testing.world"
local schema = require "moonpost.app.schema"

---@class moonpost.testing.Options
---@field app? string|table The path of app.lua, which is the default; or what it would return.
---@field env? table<string, string> The whole environment of the workers, and of `os.getenv` in the app's files.
---@field workers? integer 1 by default.
---@field roles? string[] All five by default.
---@field seed? integer Decides ids and every other chance. 1 by default.
---@field time? number The Unix time at which the clock starts; the start of 2030 (UTC) by default.
---@field sql? true|moonpost.testing.RealOptions Runs statements on a real database, in a schema of the spec's own.
---@field spans? boolean Exports spans to a collector of the kit's, for `t:spans()`.
---@field beside? moonpost.testing.Kit Shares that app's broker, clock and stubs, and gets a Redis of its own.

local string_value = schema.of_type "string"
local check_sql = schema.record {
  url = { string_value },
  schema = { string_value },
  schemas = { schema.map(schema.name, string_value) },
}

local check = schema.record {
  app = {
    function(value, path)
      return type(value) == "table" and value or schema.of_type "string"(value, path)
    end,
    default = "app.lua",
  },
  env = { schema.map(schema.text(1, 255), schema.of_type "string"), default = {} },
  workers = { schema.integer(1, 100), default = 1 },
  roles = { schema.list(schema.choice(table.unpack(Worker.ROLES)), true), default = Worker.ROLES },
  seed = { schema.integer(math.mininteger, math.maxinteger) },
  time = { schema.integer(1000000000, 9000000000) },
  sql = {
    function(value, path)
      return value and check_sql(value == true and {} or value, path) or nil
    end,
  },
  spans = { schema.of_type "boolean" },
  beside = { schema.of_type "table" },
}

local testing = {}

---Starts an app, and returns once its workers are ready. It raises if the app is not valid.
---@param options? moonpost.testing.Options
---@return moonpost.testing.Kit
function testing.start(options)
  options = check(options or {}, "testing.start")
  if options.beside and (options.seed or options.time or options.sql) then
    schema.refuse("testing.start", "an app `beside` another has that one's `seed`, `time` and `sql`")
  end
  return Kit.new(options.beside and options.beside.world or World.new(options --[[@as table]]), options)
end

return testing
