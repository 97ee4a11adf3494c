-- A lone reservation, refusable charge or partial give-back in an open window, that the lean path has left.
-- luacheck: read globals call key operations now time_left lone_charge first_action first_refuse first_capacity
-- luacheck: read globals first_cost

local GIVE_BACK, SAME_WINDOW = 8, 250

if time_left > 0 and (lone_charge or first_action == GIVE_BACK and #operations == 53) then
  local count, ends, change = call('GET', key) + 0, now + time_left, nil
  if lone_charge then
    change = count + first_cost <= first_capacity and first_cost or first_action + first_refuse > 0 and 0
  elseif first_cost < count and math.abs(struct.unpack('<d', operations, 46) - ends) < SAME_WINDOW then
    change = -first_cost
  end
  if change and count > 0 then
    if change ~= 0 then
      call('INCRBY', key, string.format('%d', change))
    end
    return struct.pack('<I8I8I8', now, count, ends)
  end
end

