-- Sets the expiry of a key that was not made by SET. If the server refuses, the key is deleted and
-- the error is returned.
-- luacheck: read globals call key now has_server_time, ignore 211
local function expire_at(time)
  -- The documented ACL has no PEXPIRE. So without the server's time, a far expiry is set first,
  -- and its time to live shows how far the server's clock is off.
  local first_expiry = has_server_time and time or 2 * now
  local set = redis.pcall('PEXPIREAT', key, string.format('%d', first_expiry))
  if set ~= 1 then
    call('DEL', key)
    return set
  elseif not has_server_time then
    call('PEXPIREAT', key, string.format('%d', time + now - call('PTTL', key)))
  end
end

