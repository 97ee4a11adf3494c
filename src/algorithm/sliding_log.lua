-- The twin of sliding_log.rs. The key is a list of hits, whose running sums wrap at 2^53. An older
-- release may have left several hits with one time.
--
-- Hits are read as they are needed, changed here, and written once at the end. The state is too
-- large to send back, so this script works out each verdict itself.
-- luacheck: read globals call key now window step expire_at HIT WRAP MAX_COUNT table.unpack

local REACH, MOST_HITS = 128, 100001

-- The hits that have been read or changed, by their index in the stored list.
local times, befores, costs = {}, {}, {}
-- Live hits run from `first` to just before `stop`. Those from `changed` on must be written, and
-- perhaps the first.
local first, stop, changed, length, first_changed
-- The running sums before the oldest live hit and after the newest.
local base, top

local function read(index)
  local hit = not times[index] and call('LINDEX', key, index)
  if hit then
    assert(#hit == 20, 'not a hit')
    times[index], befores[index], costs[index] = struct.unpack(HIT, hit)
  end
  return times[index], befores[index], costs[index]
end

-- The first index from `low` whose hit passes `test`, or else `high`. It looks near one end first.
local function search(low, high, test, from_high)
  local stride = 1
  while low < high do
    local middle = math.floor((low + high) / 2)
    local probe = from_high and math.max(high - stride, middle) or math.min(low + stride - 1, middle)
    if test(read(probe)) then
      high = probe
    else
      low = probe + 1
    end
    stride = stride * 4
  end
  return low
end

local function load()
  times, first, length, base, top = {}, 0, 0, 0, 0
  local time, before, cost = read(-1)
  if time and time + window > now then
    top = (before - (WRAP - cost)) % WRAP
    -- The documented ACL has no LLEN. A hit costs at least 1, and often just that, so the total
    -- is a good guess at the length.
    local most = math.min((top - select(2, read(0))) % WRAP, MOST_HITS)
    length = search(1, most, function(found) return not found end, true)
    first = search(0, length, function(found) return found + window > now end)
    base = select(2, read(first))
  end
  stop, changed = length, length
end

local function used()
  return (top - base) % WRAP
end

local function reset()
  stop, changed, top = first, first, base
end

-- Adds a hit, or adds to the newest if that is no older. Returns the time of that hit.
local function push(time, cost)
  if stop == first or read(stop - 1) < time then
    times[stop], befores[stop], costs[stop] = time, top, 0
    stop = stop + 1
  end
  costs[stop - 1] = costs[stop - 1] + cost
  top = (top - (WRAP - cost)) % WRAP
  changed = math.min(changed, stop - 1)
  return times[stop - 1]
end

-- Lifts off the hits from `index` on, changes the rest, and puts them back.
local function beneath(index, change, ...)
  local lifted = {}
  for each = index, stop - 1 do
    local time, _, cost = read(each)
    lifted[#lifted + 1], lifted[#lifted + 2] = time, cost
  end
  if index < stop then
    stop, top, changed = index, befores[index], math.min(changed, index)
  end
  local result = change(...)
  for each = 1, #lifted, 2 do
    push(lifted[each], lifted[each + 1])
  end
  return result
end

local function start_at(index, total)
  local _, before, cost = read(index)
  first, base, first_changed = index, (top - total) % WRAP, true
  befores[first], costs[first] = base, total - ((top - before) % WRAP - cost)
end

-- The first hit that is newer than `time`.
local function after(time)
  return search(first, stop, function(found) return found > time end, true)
end

-- The first hit after which no more than `level` is recorded.
local function last_above(level, from_high)
  local function is_last(_, before, cost)
    return (top - before) % WRAP - cost <= level
  end
  return search(first, stop, is_last, from_high)
end

local function add(cost, ago, rate)
  cost = math.min(cost, MAX_COUNT - used())
  if cost > 0 and ago < window then
    local index = ago == 0 and stop or math.max(after(now - ago), stop - REACH)
    local receipt = beneath(index, push, now - ago, cost)
    if stop - first > rate + 1 then
      start_at(stop - rate - 1, used())
    end
    return receipt
  end
end

local function refund(cost)
  if cost >= used() then
    return reset()
  end
  local index = last_above(cost, true)
  local time, before = read(index)
  local kept = (top - before) % WRAP - cost
  stop, top, changed = index, before, math.min(changed, index)
  if kept > 0 then
    times[index], costs[index], stop, top = time, kept, index + 1, (top - (WRAP - kept)) % WRAP
  end
end

local function undo(cost, receipt)
  -- The hit may have been merged into a newer one.
  local own = after(receipt - 1)
  if own < stop and receipt + window > now and cost > 0 then
    local since = (top - select(2, read(own))) % WRAP
    cost = math.min(cost, since)
    local to = last_above(since - cost, true) + 1
    if stop - to <= REACH then
      beneath(to, refund, cost)
    else
      start_at(last_above(used() - cost - 1), used() - cost)
    end
  end
end

local verdicts = {}

-- Adds five words to the reply: admitted, used, the newest hit's time, the time of the last hit
-- that must expire before a retry, and the receipt.
local function report(admitted, level, receipt)
  local newest = stop > first and read(stop - 1) or 0
  local blocker = not admitted and level >= 0 and read(last_above(level)) or 0
  verdicts[#verdicts + 1] =
    struct.pack('<I8I8I8I8I8', admitted and 1 or 0, used(), newest, blocker, receipt or 0)
end

if step(load, used, add, refund, undo, reset, report) then
  local hits = {}
  for index = math.max(changed, first), stop - 1 do
    hits[#hits + 1] = struct.pack(HIT, times[index], befores[index], costs[index])
  end
  -- An absent key is left alone. After any write, Redis would let the script write on when out of
  -- memory.
  if changed <= first and times[-1] then
    if #hits == 0 then
      call('DEL', key)
    else
      -- No stored hit stays. The last is overwritten, so that the list is never empty.
      call('LTRIM', key, -1, -1)
      call('LSET', key, 0, table.remove(hits, 1))
    end
  elseif first > 0 or changed < length then
    call('LTRIM', key, first, changed - 1)
  end
  if first_changed and changed > first then
    call('LSET', key, 0, struct.pack(HIT, read(first)))
  end
  if #hits > 0 then
    call('RPUSH', key, (table.unpack or unpack)(hits))
  end
  local failure = stop > first and expire_at(times[stop - 1] + window)
  if failure then
    return failure
  end
end
return struct.pack('<I8', now) .. table.concat(verdicts)
