---@meta _
-- What Redis gives the scripts in ledger/redis/.

---@type string[]
KEYS = {}

---@type string[]
ARGV = {}

---@type { call: (fun(command: string, ...: any): any), pcall: (fun(command: string, ...: any): any) }
redis = nil

---@type fun(list: table, first?: integer, last?: integer): ...any
unpack = nil
