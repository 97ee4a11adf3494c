-- The twin of lockout.rs. The key holds its three fields, as little-endian 64-bit integers.
-- luacheck: read globals call key operations now

local RESET, LOCK, DAY = 10, 12, 86400000

local stored = redis.pcall('GET', key) or ''
if operations:byte(3) == 1 and (type(stored) ~= 'string' or #stored ~= 24) then
  -- A reset is the way to be rid of something that weir did not write.
  stored = ''
elseif type(stored) ~= 'string' then
  return stored
end
local violations, locked_until, expires = 0, 0, 0
if stored ~= '' then
  violations, locked_until, expires = struct.unpack('<I8I8I8', stored)
end
for position = 20, #operations, 34 do
  local action, _, _, _, length = struct.unpack('<BBdddd', operations, position)
  if action == RESET then
    violations, locked_until, expires = 0, 0, 0
    call('DEL', key)
  elseif action == LOCK and now >= locked_until then
    violations = now < expires and violations + 1 or 1
    locked_until, expires = now + length, now + DAY + (length < DAY and 0 or length)
    local state = struct.pack('<I8I8I8', violations, locked_until, expires)
    call('SET', key, state, 'PX', string.format('%d', expires - now))
  end
end
return struct.pack('<I8c0', now, stored)
