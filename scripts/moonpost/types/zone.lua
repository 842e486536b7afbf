---@meta moonpost.types.zone
-- The contract of time zones.

---@class moonpost.Zone
---@field offset fun(self: moonpost.Zone, unix_seconds: integer): integer Seconds that its clocks are ahead of UTC.

---@class (partial) moonpost.Native
---@field zone fun(name: string): moonpost.Zone?, string?
