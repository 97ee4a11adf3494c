-- What every script needs: the window, the first operation and the time.
--
-- Lua counts in doubles, which are exact below 2^53. Counts stay within 2^52 and durations within 2^40.
-- luacheck: ignore 211 231

local call, key, operations = redis.call, KEYS[1], ARGV[1]
local window, now, first_action, first_refuse, first_rate, first_capacity, first_cost =
  struct.unpack('<xxxddBBddd', operations)
-- A lone charge or reservation may take a lean path. That runs ahead of step.lua, whose functions take Redis
-- longer to create than the work itself takes.
local lone_charge = #operations == 53 and first_action <= 1 and first_cost > 0

-- Where the server refuses TIME, the time stays that of the calling process.
local clock = redis.pcall('TIME')
local own_clock = clock[1]
if own_clock then
  local microseconds = clock[2] + 0
  now = clock[1] * 1000 + (microseconds - microseconds % 1000) / 1000
end

