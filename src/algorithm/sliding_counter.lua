-- The twin of sliding_counter.rs. The key holds its three fields, as little-endian 64-bit integers.
-- luacheck: read globals call key now window step mul_div MAX_COUNT

local this_start = now - now % window
local stored, start, previous, current, expires

local function reset()
  start, previous, current, expires = this_start, 0, 0, 0
end

local function load()
  reset()
  stored = call('GET', key)
  if stored then
    start, previous, current = struct.unpack('<I8I8I8', stored)
  end
  if this_start > start then
    start, previous, current = this_start, this_start == start + window and current or 0, 0
  end
end

local function update_expiry()
  if current > 0 then
    local rounded = 1
    while rounded < current do
      rounded = 2 * rounded
    end
    expires = start + 2 * window - math.floor((window - 1) / rounded)
  else
    expires = previous > 0 and start + window - math.floor((window - 1) / previous) or 0
  end
  if expires <= now then
    reset()
  end
end

local function used()
  if previous == 0 then
    return current
  end
  return math.min(mul_div(previous, math.min(start + window - now, window), window) + current, MAX_COUNT)
end

local function add(cost, ago)
  if used() == 0 then
    reset()
  end
  if ago == 0 or now - ago >= start then
    current = math.min(current + cost, MAX_COUNT)
  elseif now - ago + window >= start then
    previous = math.min(previous + cost, MAX_COUNT)
  end
  update_expiry()
end

local function refund(cost)
  previous = math.max(previous - math.max(cost - current, 0), 0)
  current = math.max(current - cost, 0)
  update_expiry()
end

local function undo(cost, receipt)
  if receipt == start then
    current = math.max(current - cost, 0)
  elseif receipt + window == start then
    previous = math.max(previous - cost, 0)
  end
  update_expiry()
end

if step(load, used, add, refund, undo, reset) then
  if expires == 0 then
    call('DEL', key)
  else
    call('SET', key, struct.pack('<I8I8I8', start, previous, current), 'PX', string.format('%d', expires - now))
  end
end
return struct.pack('<I8', now) .. (stored or '')
