-- The commonest call of all, placed ahead of step.lua so that it pays for none of it: charges that are
-- recorded whatever the count, summed in ARGV[2], in a window that is already open.
-- luacheck: read globals redis struct KEYS ARGV

do
  local key, total, manual_clock = KEYS[1], ARGV[2], ARGV[3]
  if total and total ~= '' then
    local call = redis.call
    local count = call('INCRBY', key, total)
    local left = manual_clock and call('PEXPIRETIME', key) - manual_clock or call('PTTL', key)
    -- Otherwise the general code starts over. It overwrites a key that has no time left.
    if left > 0 then
      -- One number costs Redis a tenth less than a packed string.
      if count < 2 ^ 26 and left < 2 ^ 27 then
        return count * 2 ^ 27 + left
      elseif count <= 2 ^ 52 then
        return struct.pack('<I8I8I8', 0, count - total, left)
      end
      call('DECRBY', key, total)
    end
  end
end

