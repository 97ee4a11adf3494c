-- The twin of `step` in algorithm.rs. Each algorithm's file is appended to this one.
-- luacheck: read globals call key operations now, ignore 211 231

local MAX_COUNT = 2 ^ 52
local align, months, resets = struct.unpack('<BBB', operations)

-- a * b / c and its remainder, for a, c <= 2^52 and b < 2^40. A quotient above 2^53 is approximate.
local function mul_div(a, b, c)
  local product = a * b
  if product < 2 ^ 53 then
    local remainder = math.fmod(product, c)
    return (product - remainder) / c, remainder
  end
  -- Long multiplication by the bits of b, highest first, with everything kept as a quotient and a remainder.
  local a_remainder = math.fmod(a, c)
  local a_quotient, quotient, remainder, bit = (a - a_remainder) / c, 0.0, 0.0, 2 ^ 39
  while bit >= 1 do
    quotient, remainder = 2 * quotient, 2 * remainder
    if remainder >= c then
      quotient, remainder = quotient + 1, remainder - c
    end
    if b >= bit then
      b, quotient, remainder = b - bit, quotient + a_quotient, remainder + a_remainder
      if remainder >= c then
        quotient, remainder = quotient + 1, remainder - c
      end
    end
    bit = bit / 2
  end
  return quotient, remainder
end

-- Loads the counter, applies every operation, and says whether any wrote. `report`, if given, follows each.
local function step(load, used, add, refund, give_back, reset, report)
  local CHARGE, RESERVE, DRY_RUN, OVERDRAW, PREPAY, FETCH, REFUND, REBATE, RESET = 0, 1, 2, 4, 5, 6, 7, 9, 10
  if resets == 0 then
    load()
  elseif not pcall(load) then
    -- The key holds something that weir did not write, and a reset is the way to be rid of it.
    call('DEL', key)
    load()
  end
  local written = false
  for position = 20, #operations, 34 do
    local action, refuse, rate, capacity, cost, time = struct.unpack('<BBdddd', operations, position)
    local need, left = math.max(cost, refuse), capacity - used(rate)
    local fits = need <= left
    if action == DRY_RUN or action > RESET or action == OVERDRAW and fits or action == PREPAY and left >= 0
      or not fits and (action == RESERVE or action == CHARGE and refuse == 1) then
      cost = 0
    elseif action == REBATE then
      cost = math.min(cost, -left)
    elseif action == FETCH then
      cost = math.min(cost, math.floor(left / 100))
    end
    if action == RESET then
      reset()
    elseif cost > 0 and action < REFUND then
      add(cost, math.max(now - time, 0), rate, capacity)
    elseif cost > 0 then
      (action == REFUND and refund or give_back)(cost, time, rate)
    end
    written = written or cost > 0 or action == RESET
    if report then
      report(fits or action > DRY_RUN, capacity - need)
    end
  end
  return written
end

