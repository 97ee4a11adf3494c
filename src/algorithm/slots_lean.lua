-- The lean path of slots: a lone settle of the member in ARGV[2], where at most one slot is taken.
-- That slot lapses with its key, so no clock is needed. The reply is the number of slots freed.

local taken = redis.pcall('ZCARD', KEYS[1])

if ARGV[2] and ARGV[2] ~= '' then
  if taken == 0 or taken == 1 and redis.call('ZREM', KEYS[1], ARGV[2]) == 1 then
    return taken
  end
end

