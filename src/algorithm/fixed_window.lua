-- The twin of fixed_window.rs. The key holds the count in decimal, and expires when the window ends.
-- luacheck: read globals call key operations own_clock time_left window align months step MAX_COUNT, globals now
-- luacheck: read globals SAME_WINDOW

local DAY, MOST_LAG = 86400000, 200
local FIRST_HIT, CALENDAR, ZONED = 1, 2, 3

local found, count, ends, opened, before

-- See `State::apply`. A batch has a guard only under carry-over.
local EXPECT, CARRY = 20, 21
local guard, _, _, _, carried, carried_at = struct.unpack('<BBdddd', operations, 20)
if guard == EXPECT and time_left <= 0 then
  return struct.pack('<I8', now)
end

local function load()
  -- Anything but a number fails here, and is left alone. A count with no time left, or no expiry, is over.
  found = time_left == -2 and 0 or (call('GET', key) or 0) + 0
  found = time_left > 0 and found or 0
  count, ends = found, time_left > 0 and now + time_left or 0
  before = struct.pack('<I8I8I8', now, count, ends)
end

local function start_of_month(month)
  local floor = math.floor
  local year, since_march = 1969 + floor((month + 10) / 12), (month + 10) % 12
  local leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
  return (365 * year + leap_days + floor((153 * since_march + 2) / 5) - 719468) * DAY
end

local function end_of_window(time)
  if align == ZONED then
    for position = 1, #ARGV[3], 8 do
      local known_end = struct.unpack('<I8', ARGV[3], position)
      if known_end > time then
        return known_end
      end
    end
    -- The process's clock is more than two windows behind.
    return time + window
  elseif months > 0 then
    local month = math.floor(math.floor(time / DAY) * 4800 / 146097) + 1
    while start_of_month(month) > time do
      month = month - 1
    end
    return start_of_month(month - month % months + months)
  elseif align == FIRST_HIT then
    return time + window
  end
  return time + window - (align == CALENDAR and time + 3 * DAY or time) % window
end

-- A process's clock may lag behind the one that set the key's expiry. It must not open the same window again.
if not own_clock and time_left <= 0 and end_of_window(now) - now <= MOST_LAG then
  now = end_of_window(now)
end

local function used()
  return count
end

local function add(cost, ago)
  if ago > 0 or count == 0 then
    local own_end = end_of_window(now - ago)
    if own_end <= now or count > 0 and own_end + (align == FIRST_HIT and 0 or SAME_WINDOW) < ends then
      return
    elseif count == 0 then
      ends, opened = own_end, true
    end
  end
  count = math.min(count + cost, MAX_COUNT)
end

local function refund(cost)
  count = math.max(count - cost, 0)
end

local function give_back(cost, receipt)
  if math.abs(ends - receipt) < SAME_WINDOW then
    refund(cost)
  end
end

local function reset()
  count = 0
end

local carries = guard == CARRY and time_left <= 0

local function load_and_carry()
  load()
  if carried > 0 then
    add(carried, math.max(now - carried_at, 0))
  end
end

if step(carries and load_and_carry or load, used, add, refund, give_back, reset) or carries then
  if count == 0 and guard >= EXPECT then
    ends, opened = end_of_window(now), true
  end
  if count == 0 and guard < EXPECT then
    call('DEL', key)
  elseif opened then
    call('SET', key, string.format('%d', count), 'PX', string.format('%d', ends - now))
    if own_clock then
      call('PEXPIREAT', key, string.format('%d', ends))
    end
  else
    call('INCRBY', key, string.format('%d', count - found))
  end
end
return before
