-- The twin of slots.rs. The key is a sorted set: a slot's score is when it lapses, and its member is its id and a
-- number. An id's slots are numbered from 0, newest first, so those that lapse or are freed leave no gap.
-- luacheck: read globals call key operations now window expire_at, globals used

local RESERVE, DRY_RUN, GIVE_BACK, RESET, HOLD, MAX_REPEATS = 1, 2, 8, 10, 11, 64
local pack, format = struct.pack, string.format

local found = used
if type(used) ~= 'number' then
  -- The key holds something that weir did not write, and a reset is the way to be rid of it.
  if operations:byte(3) == 0 then
    return used
  end
  call('DEL', key)
  found, used = 0, 0
elseif used > 0 then
  used = used - call('ZREMRANGEBYSCORE', key, '0', format('%d', now))
end

local reply, expires = pack('<I8', now), nil
for position = 20, #operations, 34 do
  local action, _, _, capacity, cost, id = struct.unpack('<BBdddd', operations, position)
  local admitted, receipt = used < capacity or action > DRY_RUN and action ~= HOLD, 0
  if admitted and cost > 0 and (action <= RESERVE or action == HOLD) then
    id = action == HOLD and id or now % 2 ^ 34 * 2 ^ 17 + used + 1
    local lapse = now + window
    if call('ZADD', key, 'NX', format('%d', lapse), pack('<I7B', id, 0)) == 0 then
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
      local failure = (used == 0 or lapse ~= expires) and expire_at(lapse)
      if failure then
        return failure
      end
      used, receipt, expires = used + 1, id, lapse
    end
  elseif action == GIVE_BACK and used > 0 then
    local oldest = 0
    while used > oldest + 1 and call('ZSCORE', key, pack('<I7B', id, oldest + 1)) do
      oldest = oldest + 1
    end
    for number = oldest, math.max(oldest - cost + 1, 0), -1 do
      if call('ZREM', key, pack('<I7B', id, number)) == 1 then
        used, receipt = used - 1, id
      end
    end
  elseif action == RESET then
    call('DEL', key)
    used = 0
  end
  reply = reply .. pack('<I8I8I8', admitted and 1 or 0, used, receipt)
end
-- The lean path needs a sole slot to lapse with its key, whose expiry may be that of a newer slot that is freed.
if used == 1 and (found > 1 or #operations > 53) then
  return expire_at(call('ZRANGE', key, '0', '0', 'WITHSCORES')[2] + 0) or reply
end
return reply
