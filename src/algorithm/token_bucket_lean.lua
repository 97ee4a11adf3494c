-- The lean path of a token bucket: a lone `Take` that fits or is refused, on a bucket small enough
-- to be counted in parts of a token alone.
-- luacheck: read globals call key now window is_lone_take first_refuses first_rate first_capacity
-- luacheck: read globals first_cost

if is_lone_take and first_capacity * window < 2 ^ 51 then
  local stored, spent, missing, as_of = call('GET', key), 0, 0, now
  if stored then
    local fraction, written, expires
    spent, fraction, written, expires = struct.unpack('<I8I8I8I8', stored)
    if now < expires then
      as_of = written > now and written or now
      missing = spent * window + fraction - first_rate * (as_of - written)
    end
  end
  missing = (missing > 0 and missing or 0) + first_cost * window
  local fits = missing <= first_capacity * window
  if spent <= first_capacity and (fits or first_refuses == 1) then
    if fits then
      local fraction, expires = missing % window, as_of + math.ceil(missing / first_rate)
      local state = struct.pack('<I8I8I8I8', (missing - fraction) / window, fraction, as_of, expires)
      call('SET', key, state, 'PX', string.format('%d', expires - now))
    end
    return struct.pack('<I8c0', now, stored or '')
  end
end

