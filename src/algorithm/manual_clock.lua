-- Runs ahead of a script in tests, and shows it a server whose time is the last argument. That time
-- lies in the future, and expiries are set by it, so the real server forgets no key.
-- luacheck: ignore 211

local real, manual_now = redis, tonumber(ARGV[#ARGV])

local function real_now()
  local time = real.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function expiry(key)
  local exact = real.pcall('PEXPIRETIME', key)
  while type(exact) ~= 'number' do
    local before, left = real_now(), real.call('PTTL', key)
    exact = left < 0 and left or before == real_now() and before + left
  end
  return exact
end

local function on_manual_clock(call, command, ...)
  local key, value, _, lifetime = ...
  if command == 'TIME' then
    local time = call(command)
    return time.err and time or { tostring(math.floor(manual_now / 1000)), tostring(manual_now % 1000 * 1000) }
  elseif command == 'PTTL' then
    return math.max(expiry(key) - manual_now, -2)
  elseif command == 'ZCARD' and expiry(key) >= 0 and expiry(key) <= manual_now then
    -- A sole slot lapses by its key's expiry alone.
    call('DEL', key)
  elseif command == 'SET' then
    call(command, key, value, 'PX', lifetime)
    return call('PEXPIREAT', key, string.format('%d', manual_now + lifetime))
  end
  return call(command, ...)
end

local redis = {
  call = function(...) return on_manual_clock(real.call, ...) end,
  pcall = function(...) return on_manual_clock(real.pcall, ...) end,
}

