-- The twin of estimates.rs. Each hold is three little-endian 64-bit integers: when it lapses, its cost and its receipt.
--
-- The key of one hold is a string of the last two, and lapses with it, so that SET NX and GETDEL can do this script's
-- work. The key of several is a list, of one item that has them all, so that GETDEL leaves it alone.
-- luacheck: read globals call key operations now window expire_at

local GIVE_BACK, HOLD, MAX_REPEATS, SIZE = 8, 11, 64, 24

local stored = redis.pcall('GET', key) or ''
if type(stored) ~= 'string' then
  stored = call('LINDEX', key, '0')
elseif stored ~= '' then
  stored = struct.pack('<I8c0', now + call('PTTL', key), stored)
end
local open, expires = stored, 0
while open ~= '' and struct.unpack('<I8', open) <= now do
  open = open:sub(SIZE + 1)
end
for position = 20, #operations, 34 do
  local action, _, _, _, cost, receipt = struct.unpack('<BBdddd', operations, position)
  expires = open ~= '' and struct.unpack('<I8', open, #open - SIZE + 1) or 0
  if action == HOLD and #open < MAX_REPEATS * SIZE then
    expires = math.max(expires, now + window)
    open = open .. struct.pack('<I8I8I8', expires, cost, receipt)
  elseif action == GIVE_BACK then
    open = open:sub(SIZE + 1)
  end
end
if open ~= stored and #open == SIZE then
  call('SET', key, open:sub(9), 'PX', string.format('%d', expires - now))
elseif open ~= stored then
  call('DEL', key)
  local failure = open ~= '' and call('RPUSH', key, open) and expire_at(expires)
  if failure then
    return failure
  end
end
return struct.pack('<I8c0', now, stored)
