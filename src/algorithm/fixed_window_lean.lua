-- The commonest calls of all, placed ahead of clock.lua so that they pay for nothing else: one change, in ARGV[2], to
-- a window that is already open. fixed_window_lean.rs says which they are. Any bounds are 32 bytes at the end of
-- ARGV[1], after its head of 19 and its operations of 34 each: an argument of their own would cost Redis more.
-- luacheck: globals ARGV

-- This must be read before the clock. Otherwise a window could end between the two, and be opened again, empty,
-- for a time that still lies in it.
local time_left = redis.call('PTTL', KEYS[1])
local has_bounds = #ARGV[1] % 34 ~= 19

if time_left > 0 and ARGV[2] and ARGV[2] ~= '' then
  local least, most = 0, 2 ^ 52
  local count
  if not has_bounds then
    count = redis.call('INCRBY', KEYS[1], ARGV[2])
  else
    local soonest, latest
    least, most, soonest, latest = struct.unpack('<dddd', ARGV[1], #ARGV[1] - 31)
    -- A server that refuses writes can still deny the call, further down.
    count = soonest <= time_left and time_left <= latest and tonumber(redis.pcall('INCRBY', KEYS[1], ARGV[2]))
  end
  if count and (count < least or count > most) then
    redis.call('DECRBY', KEYS[1], ARGV[2])
  elseif count and count < 2 ^ 26 and time_left < 2 ^ 27 then
    -- One number costs Redis a tenth less than a packed string.
    return count * 134217728 + time_left
  elseif count then
    return struct.pack('<I8I8I8', 0, count, time_left)
  end
end
if has_bounds then
  ARGV[1] = ARGV[1]:sub(1, -33)
end

