-- The lean path of a sliding counter: a lone `Take` that fits or is refused, on counts small enough
-- to be weighted with one multiplication.
-- luacheck: read globals call key now window is_lone_take first_refuses first_capacity first_cost

if is_lone_take then
  local stored, this_start, start, previous, current = call('GET', key), now - now % window, 0, 0, 0
  if stored then
    start, previous, current = struct.unpack('<I8I8I8', stored)
  end
  if start < this_start then
    previous, current = start + window == this_start and current or 0, 0
  end
  local weighted = previous * (this_start + window - now)
  local used = (weighted - weighted % window) / window + current
  local fits = used + first_cost <= first_capacity
  if start <= this_start and weighted < 2 ^ 52 and (fits or first_refuses == 1) then
    if fits then
      local count, rounded = current + first_cost, 1
      while rounded < count do
        rounded = 2 * rounded
      end
      if current > rounded / 2 then
        -- The count still rounds up to the same power of two, so the expiry stays.
        call('SETRANGE', key, '16', struct.pack('<I8', count))
      else
        local left = this_start + 2 * window - now - (window - 1 - (window - 1) % rounded) / rounded
        local state = struct.pack('<I8I8I8', this_start, used > 0 and previous or 0, count)
        call('SET', key, state, 'PX', string.format('%d', left))
      end
    end
    return struct.pack('<I8c0', now, stored or '')
  end
end

