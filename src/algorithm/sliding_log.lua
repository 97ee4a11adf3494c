-- The twin of sliding_log.rs. The key is a list of hits, whose running sums wrap at 2^53.
-- The state is too large to send back, so this script works out each verdict itself.
-- luacheck: read globals redis struct key now window step MAX_COUNT

local HIT, WRAP = '<I6I7I7', 2 ^ 53

-- How many hits at the head have expired (-1: all), the newest live hit's time, and the running sums
-- before the oldest live hit and after the newest.
local expired, newest, base, top

local function read(index)
  local hit = redis.call('LINDEX', key, index)
  if hit then
    return struct.unpack(HIT, hit)
  end
end

-- The first index from `low` whose hit passes `test`, or the list's length. It looks near `low` first.
local function search(low, test)
  local high
  local stride = 1
  while low ~= high do
    local probe = high and math.floor((low + high) / 2) or low + stride - 1
    local time, before, cost = read(probe)
    if not time or test(time, before, cost) then
      high = probe
    else
      low, stride = probe + 1, stride * 2
    end
  end
  return low
end

local function load()
  expired, newest, base, top = 0, 0, 0, 0
  local time, before, cost = read('-1')
  if time and time + window <= now then
    expired = -1
  elseif time then
    newest, top = time, (before - (WRAP - cost)) % WRAP
    time, base = read('0')
    if time + window <= now then
      expired = search(1, function(hit_time) return hit_time + window > now end)
      base = select(2, read(expired))
    end
  end
end

local function used()
  return (top - base) % WRAP
end

local function reset()
  redis.call('DEL', key)
  expired, newest, base, top = 0, 0, 0, 0
end

-- Keeps the first `count` hits.
local function truncate(count)
  if count == 0 then
    reset()
  else
    redis.call('LTRIM', key, '0', count - 1)
    load()
  end
end

local function trim()
  if expired < 0 then
    reset()
  elseif expired > 0 then
    redis.call('LTRIM', key, expired, '-1')
    expired = 0
  end
end

local function push(time, cost)
  local length = redis.call('RPUSH', key, struct.pack(HIT, time, top, cost))
  newest, top = time, (top - (WRAP - cost)) % WRAP
  return length
end

local function add(cost, rate)
  trim()
  cost = math.min(cost, MAX_COUNT - used())
  local surplus = cost > 0 and push(math.max(now, newest), cost) - (rate + 1) or 0
  if surplus > 0 then
    redis.call('LTRIM', key, surplus, '-1')
    local time, before, own = read('0')
    redis.call('LSET', key, '0', struct.pack(HIT, time, base, (before - base) % WRAP + own))
  end
end

local function refund(cost)
  trim()
  local left = used() - cost
  if left <= 0 then
    return reset()
  end
  local kept = search(0, function(_, before) return (before - base) % WRAP >= left end)
  local time, before = read(kept - 1)
  redis.call('LSET', key, kept - 1, struct.pack(HIT, time, before, left - (before - base) % WRAP))
  truncate(kept)
end

local function give_back(cost, _, _, receipt)
  trim()
  local from = search(0, function(time) return time >= receipt end)
  if read(from) ~= receipt then
    return
  end
  local hits = redis.call('LRANGE', key, from, '-1')
  truncate(from)
  for _, hit in ipairs(hits) do
    local time, _, own = struct.unpack(HIT, hit)
    local taken = time == receipt and math.min(own, cost) or 0
    cost = cost - taken
    if own > taken then
      push(time, own - taken)
    end
  end
end

local verdicts = {}

-- Adds: admitted, used, the newest hit's time, and the time of the last hit that must expire before a retry.
local function report(admitted, level)
  local blocker = 0
  if not admitted and level >= 0 then
    blocker = read(search(expired, function(_, before, cost) return (top - before) % WRAP - cost <= level end))
  end
  verdicts[#verdicts + 1] = struct.pack('<I8I8I8I8', admitted and 1 or 0, used(), newest, blocker)
end

load()
if step(used, add, refund, give_back, reset, report) and newest > 0 then
  redis.call('PEXPIREAT', key, string.format('%d', newest + window))
end
return struct.pack('<I8', now) .. table.concat(verdicts)
