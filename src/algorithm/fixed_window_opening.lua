-- The second lean path of a fixed window: the change in ARGV[2] opens a window of a plain length.
-- With short windows or many keys, that is a large part of all calls.
-- luacheck: read globals call key operations now window has_server_time time_left

if time_left == -2 and has_server_time and ARGV[2] and ARGV[2] ~= '' then
  local EPOCH, FIRST_HIT = 0, 1
  local expected_time_left, align, months = struct.unpack('<dBB', operations, 9)
  local is_undo = expected_time_left > 0
  if not is_undo and months == 0 and (align == EPOCH or align == FIRST_HIT) then
    local ends = now + window - (align == EPOCH and now % window or 0)
    call('SET', key, ARGV[2], 'PX', string.format('%d', ends - now))
    call('PEXPIREAT', key, string.format('%d', ends))
    return struct.pack('<I8I8I8', now, 0, 0)
  end
end

