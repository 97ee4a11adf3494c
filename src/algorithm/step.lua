-- The twin of `step` in algorithm.rs. Each algorithm's file is appended to this one.
--
-- Lua counts in doubles, which are exact below 2^53. Counts stay within 2^52 and durations within 2^40,
-- and any product of the two goes through `mul_div`.
-- luacheck: read globals redis struct KEYS ARGV, ignore 211 231

local key, operations, manual_clock = KEYS[1], ARGV[1], ARGV[3]
local MAX_COUNT = 2 ^ 52
local window, align, months, first_operation = struct.unpack('<dBB', operations)

local now
if manual_clock then
  now = tonumber(manual_clock)
else
  local time = redis.call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end

-- a * b / c and its remainder, for a <= 2^52 and b, c <= 2^40. A quotient above 2^53 is approximate.
local function mul_div(a, b, c)
  local product = a * b
  if product < 2 ^ 53 then
    local remainder = math.fmod(product, c)
    return (product - remainder) / c, remainder
  end
  -- Long multiplication in base 2^12, dividing as it goes.
  local quotient, remainder = 0, 0
  for shift = 48, 0, -12 do
    local digit = math.floor(a / 2 ^ shift) % 4096
    local partial = remainder * 4096 + digit * b
    remainder = math.fmod(partial, c)
    quotient = quotient * 4096 + (partial - remainder) / c
  end
  return quotient, remainder
end

-- Applies every operation, and says whether any of them wrote. `report`, if given, follows each.
local function step(used, add, refund, give_back, reset, report)
  local CHARGE, DRY_RUN, REFUND, GIVE_BACK, ARREARS, RESET = 0, 1, 2, 3, 4, 5
  local written = false
  for position = first_operation, #operations, 26 do
    local action, refuse, rate, capacity, cost, receipt = struct.unpack('<BBI4I4dd', operations, position)
    local need = cost == 0 and refuse or cost
    local admitted = action > DRY_RUN or used(rate) + need <= capacity
    local write
    if action == RESET then
      write = reset
    elseif cost == 0 then
      write = nil
    elseif action == CHARGE and (admitted or refuse == 0) or action == ARREARS and used(rate) > capacity then
      write = add
    elseif action == REFUND then
      write = refund
    elseif action == GIVE_BACK then
      write = give_back
    end
    if write then
      write(cost, rate, capacity, receipt)
      written = true
    end
    if report then
      report(admitted, capacity - need)
    end
  end
  return written
end

