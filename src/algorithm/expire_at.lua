-- For a key that was not made by SET. If the server refuses, the key is deleted and the error is returned.
-- luacheck: read globals call key now own_clock, ignore 211
local function expire_at(time)
  -- The documented ACL has no PEXPIRE. So on the process's clock, a far expiry shows how far the server's is off.
  local set = redis.pcall('PEXPIREAT', key, string.format('%d', own_clock and time or 2 * now))
  if set ~= 1 then
    call('DEL', key)
    return set
  elseif not own_clock then
    call('PEXPIREAT', key, string.format('%d', time + now - call('PTTL', key)))
  end
end

