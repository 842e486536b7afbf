std = "lua54"
max_line_length = 120
max_comment_line_length = false
self = false
include_files = { "**/*.lua", ".ci/*.lua", ".busted", ".luacheckrc" }
exclude_files = { "build/", "build-*/", "**/node_modules/" }

files["**/*_spec.lua"] = { std = "+busted" }
files["spec/"] = { std = "+busted" }
files["scripts/moonpost/types/"] = { ignore = { "111", "221" } }

-- Redis runs these, on Lua 5.1.
files["scripts/moonpost/ledger/redis/"] = {
  std = "lua51",
  read_globals = { "redis", "KEYS", "ARGV", "cjson", "cmsgpack", "struct", "bit" },
}
