-- The twin of slots.rs. The key is a sorted set: a slot's score is when it lapses, and its member
-- is its id and a number. An id's slots are numbered from 0, newest first, so those that lapse or
-- are freed leave no gap. The reply has four words for each operation, as in `SlotReply`.
-- luacheck: read globals call key operations now has_reset expire_at FIRST_OP OP_SIZE OP
-- luacheck: globals taken

local TAKE, PEEK, FREE, RESET, MAX_REPEATS = 0, 1, 2, 3, 64
-- No slot has this member. It keeps the key in being while a batch that has emptied it goes on.
local PLACEHOLDER = ''
local pack, format = struct.pack, string.format

local found = taken
if type(taken) ~= 'number' then
  -- The key holds something that weir did not write, and a reset is the way to be rid of it.
  if has_reset == 0 then
    return taken
  end
  call('DEL', key)
  found, taken = 0, 0
elseif taken > 0 then
  taken = taken - call('ZREMRANGEBYSCORE', key, '0', format('%d', now))
  if taken == 0 and type(redis.pcall('ZCARD', key)) ~= 'number' then
    -- All had lapsed, so nothing is lost with the key. Its next master must make the new one.
    return redis.error_reply('TRYAGAIN the key has lapsed while its slot is being moved')
  end
end

local reply = pack('<I8', now)
-- When the key expires, once that has been read or set.
local expires
local has_placeholder = false
for position = FIRST_OP, #operations, OP_SIZE do
  local action, timed, lifetime, limit, _, id = struct.unpack(OP, operations, position)
  local admitted, freed, time_left = action > PEEK or taken < limit, 0, 0
  local may_empty = action == FREE and taken == 1 or action == RESET and taken > 0
  if may_empty and not has_placeholder and position + OP_SIZE <= #operations then
    -- A server that is out of memory refuses this, and must still free slots.
    has_placeholder = type(redis.pcall('ZADD', key, '0', PLACEHOLDER)) == 'number'
  end
  if action == TAKE and admitted then
    local lapse = now + lifetime
    if call('ZADD', key, 'NX', format('%d', lapse), pack('<I7B', id, 0)) == 0 then
      -- The id is repeated, so its other slots each move up by one number.
      local lapses = {}
      repeat
        local score = call('ZSCORE', key, pack('<I7B', id, #lapses))
        lapses[#lapses + 1] = score or nil
      until not score
      admitted = #lapses < MAX_REPEATS
      lapse = math.max(lapse, lapses[1] + 0)
      lapses[0] = format('%d', lapse)
      for number = 0, admitted and #lapses or -1 do
        call('ZADD', key, lapses[number], pack('<I7B', id, number))
      end
    end
    if admitted then
      -- The key must outlast its other slots, which may have been taken under a longer `max_hold`.
      expires = taken == 0 and 0 or expires or now + call('PTTL', key)
      local failure = lapse > expires and expire_at(lapse)
      if failure then
        return failure
      end
      taken, expires = taken + 1, math.max(expires, lapse)
    end
  elseif action == FREE and taken > 0 then
    local oldest = 0
    while taken > oldest + 1 and call('ZSCORE', key, pack('<I7B', id, oldest + 1)) do
      oldest = oldest + 1
    end
    local member = pack('<I7B', id, oldest)
    if timed == 1 then
      time_left = (call('ZSCORE', key, member) or now) - now
    end
    freed = call('ZREM', key, member)
    taken = taken - freed
  elseif action == RESET and taken > 0 then
    call('ZREMRANGEBYSCORE', key, '(0', '+inf')
    taken = 0
  end
  reply = reply .. pack('<I8I8I8I8', admitted and 1 or 0, taken, freed, time_left)
end
if has_placeholder then
  call('ZREM', key, PLACEHOLDER)
end

-- The lean path needs a sole slot to lapse with its key, whose expiry may be another slot's.
if taken == 1 and (found > 1 or #operations >= FIRST_OP + OP_SIZE) then
  return expire_at(call('ZRANGE', key, '0', '0', 'WITHSCORES')[2] + 0) or reply
end
return reply
