-- The twin of estimates.rs. An entry is three little-endian 64-bit integers: when it expires, and
-- the two words of encoding.rs. A second word of 0 marks an early settle.
--
-- A key with one entry is a string of those two words, and expires with the entry, so that SET NX
-- and GETDEL can do this script's work. A key with several is a list, of one item that has them
-- all, so that GETDEL leaves it alone.
-- luacheck: read globals call key operations now expire_at FIRST_OP OP_SIZE OP

local SAVE, MAX_REPEATS, SIZE = 0, 64, 24

local stored = redis.pcall('GET', key) or ''
local is_list = type(stored) ~= 'string'
if is_list then
  stored = call('LINDEX', key, '0')
elseif stored ~= '' then
  stored = struct.pack('<I8c0', now + call('PTTL', key), stored)
end

local entries = stored

local function last_expiry()
  return entries ~= '' and struct.unpack('<I8', entries, #entries - SIZE + 1) or 0
end

local function push(lifetime, first_word, second_word)
  local expires = math.max(last_expiry(), now + lifetime)
  entries = entries .. struct.pack('<I8I8I8', expires, first_word, second_word)
end

local function remove_first()
  entries = entries:sub(SIZE + 1)
end

-- It reads an absent key of the same cluster slot, which a master refuses while that slot leaves.
local function is_slot_moving()
  local reply = redis.pcall('PTTL', key .. '{' .. key .. '}')
  return type(reply) == 'table' and tostring(reply.err):find('non local key', 1, true)
end

while entries ~= '' and struct.unpack('<I8', entries) <= now do
  remove_first()
end
for position = FIRST_OP, #operations, OP_SIZE do
  local action, leaves, lifetime, _, first_word, second_word =
    struct.unpack(OP, operations, position)
  local is_settled = entries ~= '' and struct.unpack('<I8', entries, 17) == 0
  local has_met = entries ~= '' and is_settled == (action == SAVE)
  if has_met then
    remove_first()
  elseif (action == SAVE or leaves == 1) and #entries < MAX_REPEATS * SIZE then
    push(lifetime, first_word, second_word)
  end
end

if entries ~= stored and #entries == SIZE then
  call('SET', key, entries:sub(9), 'PX', string.format('%d', last_expiry() - now))
elseif entries ~= stored and entries == '' then
  call('DEL', key)
elseif entries ~= stored then
  if is_list then
    call('LSET', key, '0', entries)
  elseif stored ~= '' and is_slot_moving() then
    return redis.error_reply('TRYAGAIN the key cannot be replaced until it has moved')
  else
    -- Only a new key can have another type.
    call('DEL', key)
    call('RPUSH', key, entries)
  end
  local failure = expire_at(last_expiry())
  if failure then
    return failure
  end
end
return struct.pack('<I8c0', now, stored)
