-- The commonest calls of all, placed ahead of clock.lua so that they pay for nothing else: one change, in ARGV[2], to
-- a window that is already open. fixed_window_lean.rs says which they are, and sets any bounds in ARGV[3].

-- This must be read before the clock. Otherwise a window could end between the two, and be opened again, empty,
-- for a time that still lies in it.
local time_left = redis.call('PTTL', KEYS[1])

if time_left > 0 and ARGV[2] and ARGV[2] ~= '' then
  local least, most = 0, 2 ^ 52
  local count
  if not ARGV[3] or ARGV[3] == '' then
    count = redis.call('INCRBY', KEYS[1], ARGV[2])
  else
    local soonest, latest
    least, most, soonest, latest = struct.unpack('<dddd', ARGV[3])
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

