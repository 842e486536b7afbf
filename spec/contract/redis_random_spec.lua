local Random = require "moonpost.testing.random"
local client = require "spec.contract.redis_client"
local realms = require "spec.contract.realms"
local support = require "spec.support"

local SEEDS = tonumber(os.getenv "MOONPOST_TEST_SEEDS") or 40
local COMMANDS_PER_SEED = 2500

local WORDS = {
  member = { "a", "b", "c", "d", "", "10", "9", "a\0b", "\xFF" },
  value = { "a", "b", "", "0", "7", "-3", "007", " 1", "1.5", "9223372036854775807", "-9223372036854775808" },
  int = { "0", "1", "2", "3", "-1", "-1", "-2", "-4", "9", "-9", "x", "1.0", "9223372036854775807" },
  small = { "0", "1", "2", "-1", "5", "x" },
  score = { "0", "1", "1", "2", "-1.5", "0.1", "1e3", "1893456000123", "1e30", "+inf", "-inf", "nan", "x" },
  step = { "1", "-2", "0.5", "0.25", "2e1", "x" },
  bound = { "-inf", "-inf", "+inf", "+inf", "0", "1", "(1", "(0.1", "2", "1e3", "x" },
  lex = { "-", "-", "+", "+", "[a", "(a", "[c", "(c", "[", "a" },
  -- Far enough off, or long enough ago, that the two clocks agree on what has expired.
  at = { "4000000000", "4100000000", "4200000000", "1", "x" },
  ms = { "4000000000123", "4100000000789", "1", "0", "-1" },
  span = { "100000000", "0", "-1", "x", "9223372036854775807" },
  side = { "LEFT", "right", "UP" },
  where = { "BEFORE", "after", "NEAR" },
  glob = { "*", "a*", "?", "[a-c]", "[^a]*", "*\\0*", "1?" },
  zflag = { "NX", "XX", "GT", "LT", "CH", "ch" },
  when = { "NX", "XX", "GT", "LT", "SOON" },
}

-- A lower-case word is drawn from WORDS, a `?` makes the words up to the next space optional, and a digit is a key,
-- which usually holds the kind that the line is for. Ranges by member are defined only where all scores are equal.
local TEMPLATES = {
  string = [[SET 1 value ?NX ?XX ?GET ?KEEPTTL ?PXAT,ms|SET 1 value|GET 1|GETSET 1 value|GETDEL 1|MGET 1 1
    GETEX 1 ?PERSIST ?EXAT,=4000000000
    MSET 1 value ?1,value ?1|MSETNX 1 value 1 value|INCR 1|DECR 1|INCRBY 1 value
    DECRBY 1 value|SETNX 1 value|APPEND 1 member|STRLEN 1|GETRANGE 1 int int]],
  volatile = [[SETEX 2 span value|PSETEX 2 span value|SET 2 value EX span|EXPIRE 2 span|PEXPIRE 2 span|PERSIST 2
    GET 2]],
  float = [[INCRBYFLOAT 2 step|HINCRBYFLOAT 2 member step|DEL 2]],
  key = [[DEL 1 ?1|UNLINK 1|EXISTS 1 1|TYPE 1|RENAME 1 1|RENAMENX 1 1|EXPIREAT 1 at ?when ?when|PEXPIREAT 1 ms ?when
    PERSIST 1|EXPIRETIME 1|PEXPIRETIME 1|TOUCH 1]],
  hash = [[HSET 1 member value ?member,value ?member|HMSET 1 member value|HSETNX 1 member value|HGET 1 member|HLEN 1
    HMGET 1 member member|HDEL 1 member ?member|HEXISTS 1 member|HKEYS 1|HVALS 1|HGETALL 1|HSTRLEN 1 member
    HINCRBY 1 member value|HSCAN 1 =0 ?MATCH,glob ?COUNT,small]],
  list = [[LPUSH 1 member ?member|RPUSH 1 member member member|LPUSHX 1 member|RPUSHX 1 member|LPOP 1 ?small
    RPOP 1 ?small|LLEN 1|LRANGE 1 int int|LRANGE 1 =0 =-1|LINDEX 1 int|LSET 1 small member|LREM 1 int member
    LTRIM 1 int int
    LINSERT 1 where member member|RPOPLPUSH 1 1|LMOVE 1 1 side side]],
  set = [[SADD 1 member member ?member|SREM 1 member ?member|SCARD 1|SISMEMBER 1 member|SMISMEMBER 1 member member
    SMEMBERS 1|SMOVE 1 1 member|SUNION 1 1|SINTER 1 1|SDIFF 1 1|SUNIONSTORE 1 1 1|SINTERSTORE 1 1 1|SDIFFSTORE 1 1 ?1
    SPOP 1 =20|SRANDMEMBER 1 =20]],
  zset = [[ZADD 1 ?zflag ?zflag score member ?score,member|ZADD 1 score member score member
    ZADD 1 ?zflag INCR score member
    ZINCRBY 1 score member|ZREM 1 member ?member|ZCARD 1|ZSCORE 1 member|ZMSCORE 1 member member|ZRANK 1 member
    ZREVRANK 1 member|ZCOUNT 1 bound bound|ZRANGE 1 int int ?REV ?WITHSCORES ?LIMIT,small,small|ZPOPMIN 1 ?small
    ZRANGE 1 bound bound BYSCORE ?REV ?LIMIT,small,small ?WITHSCORES|ZREVRANGE 1 int int ?WITHSCORES|ZPOPMAX 1 ?small
    ZRANGEBYSCORE 1 bound bound ?WITHSCORES ?LIMIT,small,small ?REV|ZREVRANGEBYSCORE 1 bound bound ?LIMIT,small,small
    ZREMRANGEBYRANK 1 int int|ZREMRANGEBYSCORE 1 bound bound]],
  lex = [[ZADD 2 =0 member =0 member|ZRANGE 2 lex lex BYLEX ?REV ?LIMIT,small,small ?WITHSCORES|ZLEXCOUNT 2 lex lex
    ZRANGEBYLEX 2 lex lex ?LIMIT,small,small|ZREVRANGEBYLEX 2 lex lex|ZREMRANGEBYLEX 2 lex lex]],
}
local KINDS = { "string", "hash", "list", "set", "zset" }
local UNORDERED = { SMEMBERS = true, SUNION = true, SINTER = true, SDIFF = true, SPOP = true, SRANDMEMBER = true }

local lines = {}
for _, group in ipairs(require("moonpost.text").keys(TEMPLATES)) do
  for line in TEMPLATES[group]:gmatch "[^|\n]+" do
    lines[#lines + 1] = { group = group, text = line }
  end
end

local function generate(random, prefix)
  local line, command = random:pick(lines), {}
  for part in line.text:gmatch "%S+" do
    for word in (part:find "^%?" and random:chance(0.65) and "" or part):gmatch "[^?,]+" do
      if word == "1" then
        local kind = (line.group == "key" or random:chance(0.05)) and random:pick(KINDS) or line.group
        word = prefix .. kind .. random:between(1, 2)
      elseif word == "2" then
        word = prefix .. line.group
      else
        word = word:match "^=(.*)" or WORDS[word] and random:pick(WORDS[word]) or word
      end
      command[#command + 1] = word
    end
  end
  if #command > 1 and random:chance(0.02) and not UNORDERED[command[1]] then
    command[#command] = nil
  end
  return command
end

-- Redis 7.0 prints a score with 17 digits, and later servers with as few as give the same number.
local function by_value(reply)
  for index, item in ipairs(type(reply) == "table" and reply or {}) do
    reply[index] = by_value(item)
  end
  return type(reply) == "string" and reply:find "[.e]" and tonumber(reply) or reply
end

local function replies(realm, commands, prefix)
  return realms[realm](function(connect)
    local call, socket, receive = client(connect)
    local found = {}
    for _, command in ipairs(commands) do
      socket:send(command)
    end
    for index, command in ipairs(commands) do
      found[index] = receive()
      if UNORDERED[command[1]] and type(found[index]) == "table" then
        table.sort(found[index])
      elseif command[1]:find "^Z" then
        found[index] = by_value(found[index])
      end
    end
    call("DEL", prefix, table.unpack(call("KEYS", prefix .. "*")))
    return found
  end)
end

describe("the in-memory Redis", function()
  for seed = 1, SEEDS do
    it("answers random commands as the real one does, seed " .. seed, function()
      local random, prefix, commands = Random.new(seed), support.name "contract", {}
      for index = 1, COMMANDS_PER_SEED do
        commands[index] = generate(random, prefix)
      end
      local real, memory = replies("real", commands, prefix), replies("memory", commands, prefix)
      for index, command in ipairs(commands) do
        if real[index] ~= memory[index] then
          assert.same(real[index], memory[index], ("command %d: %s"):format(index, table.concat(command, " ")))
        end
      end
    end)
  end
end)
