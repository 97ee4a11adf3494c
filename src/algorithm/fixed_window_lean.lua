-- The commonest call of all, placed ahead of clock.lua so that it pays for nothing else: charges that are recorded
-- whatever the count, summed in ARGV[2], in a window that is already open.

-- This must be read before the clock. Otherwise a window could end between the two, and be opened again, empty,
-- for a time that still lies in it.
local time_left = redis.call('PTTL', KEYS[1])

if time_left > 0 and ARGV[2] and ARGV[2] ~= '' then
  local count = redis.call('INCRBY', KEYS[1], ARGV[2])
  -- One number costs Redis a tenth less than a packed string.
  if count < 2 ^ 26 and time_left < 2 ^ 27 then
    return count * 134217728 + time_left
  elseif count <= 2 ^ 52 then
    return struct.pack('<I8I8I8', 0, count - ARGV[2], time_left)
  end
  redis.call('DECRBY', KEYS[1], ARGV[2])
end

