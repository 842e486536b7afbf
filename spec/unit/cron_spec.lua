local cron = require "moonpost.timers.cron"

local function unix(stamp)
  local year, month, day, hour, minute, second = stamp:match "^(%d+)-(%d+)-(%d+) (%d+):(%d+):?(%d*)$"
  local march_year, march_month = year - (tonumber(month) < 3 and 1 or 0), (month + 9) % 12
  local leap_days = march_year // 4 - march_year // 100 + march_year // 400
  local days = march_year * 365 + leap_days + (153 * march_month + 2) // 5 + day - 719469
  return days * 86400 + hour * 3600 + minute * 60 + (tonumber(second) or 0)
end

-- All stamps are UTC.
local function ticks(expression, zone, from, ...)
  local schedule, at, found = assert(cron.parse(expression, zone)), unix(from), {}
  for index = 1, select("#", ...) do
    at = schedule:next(at)
    found[index] = os.date(at % 60 == 0 and "!%Y-%m-%d %H:%M" or "!%Y-%m-%d %H:%M:%S", at)
  end
  assert.same({ ... }, found)
end

describe("cron", function()
  it("gives the first tick strictly after a moment, as an integer", function()
    local hourly = assert(cron.parse "0 * * * *")
    assert.equal(7200, hourly:next(3600))
    assert.equal(3600, hourly:next(3599.9))
    assert.equal("integer", math.type(hourly:next(0.5)))
  end)

  -- 1 March 2024 was a Friday.
  for expression, expected in pairs {
    ["0 0 0/1 * * ?"] = { "2024-03-01 01:00", "2024-03-01 02:00" },
    ["*/20 * * * * *"] = { "2024-03-01 00:00:20", "2024-03-01 00:00:40", "2024-03-01 00:01" },
    ["10-30/15,59 4 * * *"] = { "2024-03-01 04:10", "2024-03-01 04:25", "2024-03-01 04:59", "2024-03-02 04:10" },
    ["  0\t9 * * mon-FRI\r\n"] = { "2024-03-01 09:00", "2024-03-04 09:00" },
    ["0 0 0 * * SUN/2"] = { "2024-03-03 00:00", "2024-03-10 00:00" },
    ["0 0 0 * * SUN-SUN/3"] = { "2024-03-02 00:00", "2024-03-03 00:00", "2024-03-06 00:00" },
    ["0 0 * * SAT-SUN"] = { "2024-03-02 00:00", "2024-03-03 00:00", "2024-03-09 00:00" },
    ["0 0 * * 7"] = { "2024-03-03 00:00" },
    ["0 0 1 jan,JUL *"] = { "2024-07-01 00:00", "2025-01-01 00:00" },
    ["0 0 31 * *"] = { "2024-03-31 00:00", "2024-05-31 00:00" },
    ["0 0 29 2 *"] = { "2028-02-29 00:00" },
    ["@hourly"] = { "2024-03-01 01:00" },
    ["@weekly"] = { "2024-03-03 00:00" },
    ["@Yearly"] = { "2025-01-01 00:00" },
    ["0 0 13 * FRI"] = { "2024-03-08 00:00", "2024-03-13 00:00", "2024-03-15 00:00" },
    ["0 0 */2 * FRI"] = { "2024-03-15 00:00", "2024-03-29 00:00" },
    ["0 0 0 13 * FRI"] = { "2024-09-13 00:00", "2024-12-13 00:00" },
    ["0 0 * * */3"] = { "2024-03-02 00:00", "2024-03-03 00:00", "2024-03-06 00:00" },
    ["0 0 0 ? * */3"] = { "2024-03-03 00:00", "2024-03-04 00:00", "2024-03-07 00:00" },
    ["0 0 0 L * ?"] = { "2024-03-31 00:00", "2024-04-30 00:00" },
    ["0 0 0 L-2 2 ?"] = { "2025-02-26 00:00" },
    ["0 0 0 LW * ?"] = { "2024-03-29 00:00", "2024-04-30 00:00" },
    ["0 0 0 1W 6,9 ?"] = { "2024-06-03 00:00", "2024-09-02 00:00" },
    ["0 0 0 15W 6 ?"] = { "2024-06-14 00:00" },
    ["0 0 0 ? * THUL"] = { "2024-03-28 00:00", "2024-04-25 00:00" },
    ["0 0 0 ? * 5#5"] = { "2024-03-29 00:00", "2024-05-31 00:00" },
  } do
    it(("follows %q"):format(expression), function()
      ticks(expression, nil, "2024-03-01 00:00", table.unpack(expected))
    end)
  end

  it("finds a tick that is forty years away", function()
    ticks("0 0 0 29 2 MON", nil, "2072-03-01 00:00", "2112-02-29 00:00")
  end)

  for expression, reason in pairs {
    [""] = "has 0",
    ["0 0 0 * * ? 2030"] = "has 7",
    ["60 * * * *"] = 'the minute "60" is not a value, range or step of 0 to 59',
    ["* * * * FRIDAY"] = "or SUN to SAT",
    ["1,,2 * * * *"] = 'the minute ""',
    ["? * * * *"] = 'the minute "?"',
    ["0 L * * *"] = 'the hour "L"',
    ["0 0 * * 5#6"] = 'the day of week "5#6"',
    ["0 22-2 * * *"] = 'try "22-23,0-2"',
    ["*/0 * * * *"] = "needs a step of 1 to 60",
    ["*/90 * * * *"] = "use `every`",
    ["@hourley"] = 'did you mean "@hourly"?',
    ["0 0 30 2 *"] = "never fires",
    ["0 0 0 1 * MON#2"] = "never fires",
    [5] = "must be a string",
  } do
    it(("refuses %q"):format(expression), function()
      local schedule, refusal = cron.parse(expression)
      assert.is_nil(schedule)
      assert.matches(reason, refusal, 1, true)
    end)
  end

  describe("in a time zone", function()
    it("reads the fields on that zone's clocks, and leaves the process's zone alone", function()
      local before = os.date("%c %z", 0)
      ticks("0 9 * * MON", "Asia/Shanghai", "2024-03-01 00:00", "2024-03-04 01:00")
      ticks("0 * * * *", "Asia/Kathmandu", "2024-03-01 00:00", "2024-03-01 00:15")
      ticks("0 12 1 1,7 *", "Europe/Berlin", "2050-01-01 00:00", "2050-01-01 11:00", "2050-07-01 10:00")
      assert.equal(before, os.date("%c %z", 0))
    end)

    it("refuses what is not the name of a zone", function()
      for _, zone in ipairs { "Mars/Olympus", "Asia", "UTC+8", "+08:00", "/etc/localtime", "", "Berlin", 8 } do
        assert.matches("not a known time zone", select(2, cron.parse("@daily", zone)))
      end
    end)

    -- Berlin's clocks went from 02:00 to 03:00 at 01:00 UTC on 31 March 2024, and back at 01:00 UTC on 27 October.
    it("fires skipped times once, right after the gap", function()
      ticks("15,45 2 * * *", "Europe/Berlin", "2024-03-30 12:00", "2024-03-31 01:00", "2024-04-01 00:15")
      ticks("0 2,3 * * *", "Europe/Berlin", "2024-03-31 00:59:59", "2024-03-31 01:00", "2024-04-01 00:00")
      ticks("@daily", "America/Santiago", "2024-09-07 12:00", "2024-09-08 04:00", "2024-09-09 03:00")
      ticks("15 2 * * *", "Australia/Lord_Howe", "2024-10-05 00:00", "2024-10-05 15:30", "2024-10-06 15:15")
    end)

    it("fires a repeated time once, from wherever it is asked", function()
      ticks("30 2 * * *", "Europe/Berlin", "2024-10-26 12:00", "2024-10-27 00:30", "2024-10-28 01:30")
      ticks("30 2 * * *", "Europe/Berlin", "2024-10-27 01:10", "2024-10-28 01:30")
      ticks("0 3 * * *", "Europe/Berlin", "2024-10-26 12:00", "2024-10-27 02:00")
    end)

    it("follows elapsed time when every hour is allowed", function()
      for _, expression in ipairs { "30 * * * *", "0 30 0/1 * * ?" } do
        ticks(expression, "Europe/Berlin", "2024-03-31 00:00", "2024-03-31 00:30", "2024-03-31 01:30")
        ticks(expression, "Europe/Berlin", "2024-10-27 00:00", "2024-10-27 00:30", "2024-10-27 01:30")
      end
    end)
  end)
end)
