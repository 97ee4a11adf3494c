-- The lean path of a sliding log: a lone `Take` that fits, on a log from which at most a few hits
-- have expired.
-- luacheck: read globals call key now has_server_time window is_lone_take first_capacity first_cost

local HIT, WRAP = '<I6I7I7', 2 ^ 53

if is_lone_take and has_server_time then
  local newest, expired, oldest_time, base, top = call('LINDEX', key, '-1'), 0, now, 0, 0
  local time, before, cost = 0, 0, 0
  if newest then
    time, before, cost = struct.unpack(HIT, newest)
    top, oldest_time = (before - (WRAP - cost)) % WRAP, time
    assert(#newest == 20, 'not a hit')
    if time + window > now then
      oldest_time, base = struct.unpack(HIT, call('LINDEX', key, '0'))
      while oldest_time + window <= now and expired < 4 do
        expired = expired + 1
        oldest_time, base = struct.unpack(HIT, call('LINDEX', key, string.format('%d', expired)))
      end
    end
  end
  local used = (top - base) % WRAP + first_cost
  if used <= first_capacity and oldest_time + window > now then
    if expired > 0 then
      call('LTRIM', key, string.format('%d', expired), '-1')
    end
    if time >= now then
      call('LSET', key, '-1', struct.pack(HIT, time, before, cost + first_cost))
    else
      time = now
      call('RPUSH', key, struct.pack(HIT, now, top, first_cost))
      local set = redis.pcall('PEXPIREAT', key, string.format('%d', now + window))
      if set ~= 1 then
        call('LTRIM', key, '0', '-2')
        return set
      end
    end
    return struct.pack('<I8I8I8I8I8I8', now, 1, used, time, 0, time)
  end
end

