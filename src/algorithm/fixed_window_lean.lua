-- The lean path of a fixed window, for the commonest calls of all: one change, in ARGV[2], to a
-- window that is open. lean.rs says which calls those are, and what the two bounds mean. It runs
-- ahead of header.lua, so it reads no clock and pays for nothing else.

-- This must be read before the clock. Otherwise a window could end between the two, and be opened
-- again, empty, for a time that still lies in it.
local time_left = redis.call('PTTL', KEYS[1])

if time_left > 0 and ARGV[2] and ARGV[2] ~= '' then
  local most, expected_time_left = struct.unpack('<dd', ARGV[1])
  local is_undo = expected_time_left > 0
  -- A server that refuses writes can still deny the call, further down.
  local count = (not is_undo or math.abs(time_left - expected_time_left) <= 100)
    and redis.pcall('INCRBY', KEYS[1], ARGV[2])
  if type(count) == 'number' then
    if count > most or count < 1 then
      redis.call('DECRBY', KEYS[1], ARGV[2])
    elseif count < 2 ^ 26 and time_left < 2 ^ 27 then
      -- One number costs Redis a tenth less than a packed string.
      return count * 134217728 + time_left
    else
      return struct.pack('<I8I8I8', 0, count, time_left)
    end
  end
end

