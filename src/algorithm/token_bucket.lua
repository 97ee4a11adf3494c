-- The twin of token_bucket.rs. The key holds its four fields, as little-endian 64-bit integers.
-- luacheck: read globals call key now window step mul_div MAX_COUNT

local TEN_YEARS, HORIZON = 315360000000, 630720000000

local stored
local spent, fraction, as_of, expires = 0, 0, 0, 0

local function load()
  stored = call('GET', key)
  if stored then
    spent, fraction, as_of, expires = struct.unpack('<I8I8I8I8', stored)
  end
end

local function minus(whole, part, less_whole, less_part)
  whole, part = whole - less_whole, part - less_part
  if part < 0 then
    whole, part = whole - 1, part + window
  end
  if whole < 0 then
    return 0, 0
  end
  return whole, part
end

local function refilled(rate, time)
  if now >= expires then
    return 0, 0, time
  elseif time <= as_of then
    return spent, fraction, as_of
  end
  local whole, part = minus(spent, fraction, mul_div(rate, math.min(time - as_of, HORIZON), window))
  return whole, part, time
end

local function update_expiry(rate)
  local time, remainder = mul_div(spent, window, rate)
  time = time + math.ceil((remainder + fraction) / rate)
  expires = time > 0 and as_of + math.min(time, HORIZON) or 0
end

local function used(rate)
  local whole, part = refilled(rate, now)
  return part > 0 and whole + 1 or whole
end

local function outstanding(cost, time, rate)
  return minus(cost, 0, mul_div(rate, math.min(math.max(time, 0), HORIZON), window))
end

local function add(cost, ago, rate, capacity)
  spent, fraction, as_of = refilled(rate, now - ago)
  local whole, part = outstanding(cost, math.min(ago, as_of - now + ago), rate)
  spent, fraction = spent + whole + math.floor((fraction + part) / window), (fraction + part) % window
  if spent >= capacity then
    local most = math.min(mul_div(rate, TEN_YEARS, window) + capacity, MAX_COUNT)
    if spent >= most then
      spent, fraction = most, 0
    end
  end
  update_expiry(rate)
end

local function undo(cost, receipt, rate)
  spent, fraction, as_of = refilled(rate, now)
  spent, fraction = minus(spent, fraction, outstanding(cost, as_of - receipt, rate))
  update_expiry(rate)
end

local function reset()
  expires = 0
end

if step(load, used, add, undo, undo, reset) then
  if expires <= now then
    call('DEL', key)
  else
    local state = struct.pack('<I8I8I8I8', spent, fraction, as_of, expires)
    call('SET', key, state, 'PX', string.format('%d', expires - now))
  end
end
return struct.pack('<I8', now) .. (stored or '')
