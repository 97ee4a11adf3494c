-- The lean paths of a billing period. One is for a call that only reads, which ARGV[2] marks. The
-- other is for a lone `Take` or `Meet` in a used, open period, under the limit and anchor that the
-- counter last met. That rewrites only the period's count. billing_period.lua has the layout.
-- luacheck: read globals call key now is_lone_take first_refuses first_rate first_capacity
-- luacheck: read globals first_cost first_action operations

if ARGV[2] == 'read' then
  return struct.pack('<I8c0', now, call('GET', key) or '')
elseif is_lone_take or #operations == 69 and first_action == 1 then
  local stored = call('GET', key)
  if stored and #stored % 19 == 12 then
    local limit, anchoring, used, _, ends = struct.unpack('<I7I5I7I6I6', stored)
    local fits = used + first_cost <= limit
    local is_as_met = now < ends and used > 0 and limit == first_capacity and anchoring == first_rate
    if is_as_met and (fits or first_refuses == 1) then
      if fits and is_lone_take then
        call('SETRANGE', key, '12', struct.pack('<I7', used + first_cost))
      end
      return struct.pack('<I8c0', now, stored)
    end
  end
end

