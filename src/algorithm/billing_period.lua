-- The twin of billing_period.rs. The key holds the last limit and anchor, in 7 and 5 bytes. Then
-- come the periods, newest first: the count, start and end of each, in 7, 6 and 6 bytes.
--
-- An operation has its anchor in place of a rate. ARGV[3] has the offsets of a time zone.
-- luacheck: read globals call key operations now window step start_of_month DAY MAX_COUNT
-- luacheck: read globals FIRST_OP OP_SIZE OP

local HEAD, HEAD_SIZE, PERIOD, PERIOD_SIZE = '<I7I5', 12, '<I7I6I6', 19
local FALLBACK, SETTINGS, ENTRY = 0, 1, 2
local TAKE, PEEK, RESTORE = 0, 1, 32
local MOST_PERIODS, MEAN_MONTH = 13, 2629746000

local retention = math.min(MOST_PERIODS * window, 3650 * DAY)
local months = struct.unpack('<B', operations, 18)
local stored, last_limit, last_anchoring, periods

local function clear()
  last_limit, last_anchoring, periods = 0, 0, {}
end

local function load()
  clear()
  stored = call('GET', key)
  if not stored then
    return
  end
  assert(#stored % PERIOD_SIZE == HEAD_SIZE and #stored > HEAD_SIZE, 'not a billing period')
  last_limit, last_anchoring = struct.unpack(HEAD, stored)
  for position = HEAD_SIZE + 1, #stored, PERIOD_SIZE do
    local count, start, ends = struct.unpack(PERIOD, stored, position)
    periods[#periods + 1] = { used = count, start = start, ends = ends }
  end
  if periods[1].ends + retention <= now then
    clear()
  end
end

-- When the zone's clocks first show this, or jump past it. See `Zone::offsets`.
local function time_of(wall_clock)
  local offsets, offset = ARGV[3] or '', 0
  for position = 1, #offsets, 16 do
    local from, next_offset = struct.unpack('<dd', offsets, position)
    if from <= wall_clock then
      offset = next_offset
    end
  end
  return math.max(wall_clock - offset, 0)
end

local function add_months(time, count)
  local own_month = math.floor(time / MEAN_MONTH) + 1
  while start_of_month(own_month) > time do
    own_month = own_month - 1
  end
  local month = own_month + count
  local on_same_day = start_of_month(month) + time - start_of_month(own_month)
  return math.min(on_same_day, start_of_month(month + 1) - DAY + time % DAY)
end

local function start_of_period(anchor, number)
  local wall_clock = months > 0 and add_months(anchor, number * months) or anchor + number * window
  return wall_clock < 0 and 0 or time_of(wall_clock)
end

local function period_at(anchoring, time)
  local anchor = math.floor(anchoring / 4) * 1000
  local number = math.floor((time - anchor) / (months > 0 and months * MEAN_MONTH or window))
  while start_of_period(anchor, number) > time do
    number = number - 1
  end
  while start_of_period(anchor, number + 1) <= time do
    number = number + 1
  end
  local start, ends = start_of_period(anchor, number), start_of_period(anchor, number + 1)
  return { used = 0, start = start, ends = ends }
end

local function open()
  return periods[1] and now < periods[1].ends and periods[1]
end

-- The index of the period that holds a time. That period is added if it is new.
local function find(anchoring, time)
  if open() and time >= math.min(periods[1].start, now) then
    return 1
  end
  local index = 1
  while periods[index] and periods[index].start > time do
    index = index + 1
  end
  local older, newer = periods[index], periods[index - 1]
  if older and time < older.ends then
    return index
  end
  local is_remembered = anchoring % 4 == FALLBACK and last_anchoring % 4 == ENTRY
  local period = period_at(is_remembered and last_anchoring or anchoring, time)
  period.start = math.max(period.start, older and older.ends or 0)
  period.ends = math.min(period.ends, newer and newer.start or period.ends)
  table.insert(periods, index, period)
  return index
end

local function tidy()
  for index = #periods, 2, -1 do
    if periods[index].used == 0 then
      table.remove(periods, index)
    end
  end
  periods[MOST_PERIODS + 1] = nil
end

local function adopt_anchor(anchoring)
  local period = open()
  if period and period.start <= now and anchoring % 4 ~= FALLBACK then
    if period.used == 0 or last_anchoring % 4 == FALLBACK then
      local dates = period_at(anchoring, now)
      period.start, period.ends = math.max(dates.start, periods[2] and periods[2].ends or 0), dates.ends
    end
  end
end

local function note(anchoring, capacity)
  if periods[1] and anchoring % 4 ~= FALLBACK then
    last_limit, last_anchoring = capacity, anchoring
  elseif periods[1] and last_limit == 0 then
    last_limit = capacity
  end
end

local function used()
  return open() and periods[1].used or 0
end

local function add(cost, ago, anchoring, capacity)
  if ago < retention then
    adopt_anchor(anchoring)
    local index = find(anchoring, now - ago)
    periods[index].used = math.min(periods[index].used + cost, MAX_COUNT)
    if index == 1 then
      note(anchoring, capacity)
    end
    tidy()
  end
end

local function undo(cost, receipt)
  for _, period in ipairs(periods) do
    if period.start < receipt and receipt <= period.ends then
      period.used = math.max(period.used - cost, 0)
    end
  end
  tidy()
  if #periods == 1 and periods[1].used == 0 then
    clear()
  end
end

local function refund(cost)
  if open() then
    undo(cost, periods[1].ends)
  end
end

local function reset()
  if open() and last_anchoring % 4 == ENTRY then
    periods[1].used = 0
  else
    refund(MAX_COUNT)
  end
end

local function restore(period, adds)
  local index = 1
  while periods[index] and periods[index].ends > period.ends do
    index = index + 1
  end
  local is_same = periods[index] and periods[index].ends == period.ends
  local has_older_open = periods[2] and now < periods[2].ends
  if now < period.ends and open() and not has_older_open then
    index, is_same = 1, true
  end
  if now < period.ends and last_anchoring % 4 == FALLBACK then
    last_anchoring = last_anchoring + SETTINGS
  end
  if is_same then
    local own = periods[index].used
    period.used = adds and math.min(own + period.used, MAX_COUNT) or math.max(own, period.used)
    periods[index] = period
  else
    table.insert(periods, index, period)
  end
  for older = 2, #periods do
    periods[older - 1].start = math.max(periods[older - 1].start, periods[older].ends)
  end
  tidy()
end

-- Called after each operation, for what `step` knows nothing of.
local position = FIRST_OP
local function finish_operation()
  local action, flag, first, second, cost, time = struct.unpack(OP, operations, position)
  position = position + OP_SIZE
  local is_meet = action == PEEK and flag == 1
  if is_meet and not periods[1] then
    periods[1] = period_at(first, now)
  end
  if action == TAKE or is_meet then
    adopt_anchor(first)
    note(first, second)
  elseif action == RESTORE and (periods[1] or time + retention > now) then
    restore({ used = cost, start = first, ends = time }, flag == 1)
  end
end

local is_written = step(load, used, add, refund, undo, reset, finish_operation)
if periods[1] then
  local parts = { struct.pack(HEAD, last_limit, last_anchoring) }
  for index, period in ipairs(periods) do
    parts[index + 1] = struct.pack(PERIOD, period.used, period.start, period.ends)
  end
  local state = table.concat(parts)
  if state ~= stored then
    call('SET', key, state, 'PX', string.format('%d', periods[1].ends + retention - now))
  end
elseif is_written and stored then
  call('DEL', key)
end
return struct.pack('<I8', now) .. (stored or '')
