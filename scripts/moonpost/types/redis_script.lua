---@meta _
-- What Redis gives the scripts in ledger/redis/.

---@type string[]
KEYS = {}

---@type string[]
ARGV = {}

---@class moonpost.RedisLibrary
---@field call fun(command: string, ...: any): any Scripts use `ledger.call`, which first sends the writes that are gathered.
---@field pcall fun(command: string, ...: any): any
---@field error_reply fun(message: string): table
---@field acl_check_cmd fun(command: string, ...: string): boolean From Redis 7 on.
redis = {}

---@type fun(list: table, first?: integer, last?: integer): ...any
unpack = nil
