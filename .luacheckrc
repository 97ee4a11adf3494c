-- Redis runs Lua 5.1, and gives each script these globals.
std = "lua51"
read_globals = { "redis", "KEYS", "ARGV", "struct", "cmsgpack", "cjson", "bit" }
max_line_length = 120
