-- The twin of demand.rs. The key holds the sum in decimal.
-- luacheck: read globals call key operations now FIRST_OP OP_SIZE OP

local LIFETIME, MAX_COUNT = 20000, 2 ^ 52

local time_left = call('PTTL', key)
local found = time_left > 0 and call('GET', key) + 0 or 0
local sum, is_new = found, false
for position = FIRST_OP, #operations, OP_SIZE do
  local _, is_negative, _, _, amount = struct.unpack(OP, operations, position)
  local change = is_negative == 1 and -amount or amount
  is_new = is_new or sum == 0
  sum = math.min(math.max(sum + change, 0), MAX_COUNT)
end
if sum == 0 then
  call('DEL', key)
elseif is_new then
  call('SET', key, string.format('%d', sum), 'PX', string.format('%d', LIFETIME))
else
  call('INCRBY', key, string.format('%d', sum - found))
end
return struct.pack('<I8I8I8', now, found, found > 0 and now + time_left or 0)
