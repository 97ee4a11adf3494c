-- The twin of estimates.rs. The key holds three little-endian 64-bit integers for each hold.
-- luacheck: read globals call key operations now window

local GIVE_BACK, HOLD, MAX_REPEATS, SIZE = 8, 11, 64, 24

local stored = call('GET', key) or ''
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
if open ~= stored and open == '' then
  call('DEL', key)
elseif open ~= stored then
  call('SET', key, open, 'PX', string.format('%d', expires - now))
end
return struct.pack('<I8c0', now, stored)
