-- The start of every script: the call's header, its first operation, and the time. script.rs has
-- the layout of ARGV[1].
--
-- Lua counts in doubles, which are exact below 2^53. Counts stay within 2^52 and durations within
-- 2^40.
--
-- While a cluster moves a slot, its old master refuses every command for a key that it does not
-- have. So a script may delete or empty its key only with its last command.
-- luacheck: ignore 211 231

local FIRST_OP, OP_SIZE, OP = 36, 34, '<BBdddd'

local call, key, operations = redis.call, KEYS[1], ARGV[1]
local has_reset, window, now, first_action, first_refuses, first_rate, first_capacity, first_cost =
  struct.unpack('<BddBBddd', operations, 19)
-- On a counter, a lone `Take` may use a lean path. That runs ahead of counter.lua, whose functions
-- take Redis longer to create than the work itself takes.
local is_lone_take = #operations == 69 and first_action == 0 and first_cost > 0

-- Where the server refuses TIME, the time stays that of the calling process.
local clock = redis.pcall('TIME')
local has_server_time = clock[1]
if has_server_time then
  local microseconds = clock[2] + 0
  now = clock[1] * 1000 + (microseconds - microseconds % 1000) / 1000
end

