local client = require "spec.contract.redis_client"
local native = require "moonpost.native"
local realms = require "spec.contract.realms"
local support = require "spec.support"

local both = realms.both(it)

describe("Redis", function()
  local key

  before_each(function()
    key = support.name "contract"
  end)

  both("answers a pipeline in order, with each kind of reply", function(connect)
    local _, socket, receive = client(connect)
    for _, command in ipairs { { "SET", key, 7 }, { "incr", key }, { "MGET", key, key .. "x" }, { "LLEN", key } } do
      socket:send(command)
    end
    socket:send { "GETDEL", key }
    assert.same({ "OK", 8, { "8", false } }, { receive(), receive(), receive() })
    assert.same({ err = "WRONGTYPE Operation against a key holding the wrong kind of value" }, receive())
    assert.equal("8", receive())
  end)

  both("spells a float in its shortest way, and a whole one as an integer", function(connect)
    local call = client(connect)
    assert.same({ "0.1", "3", "-inf" }, { call("ECHO", 0.1), call("ECHO", 3.0), call("ECHO", -math.huge) })
  end)

  both("expires a key by the clock that TIME tells", function(connect)
    local call = client(connect)
    local time = call "TIME"
    local at = time[1] * 1000 + time[2] // 1000 + 60000
    call("SET", key, "v", "PXAT", at)
    assert.equal(at, call("PEXPIRETIME", key))
    call("PEXPIRE", key, 20)
    support.eventually(function()
      return call("EXISTS", key) == 0
    end)
  end)

  both("keeps databases and client names apart", function(connect)
    local one, other = client(connect), client(connect)
    assert.same({ "OK", "OK", "OK" }, { one("SELECT", 3), one("SET", key, "v"), one("CLIENT", "SETNAME", "one") })
    assert.same({ false, false }, { other("GET", key), other("CLIENT", "GETNAME") })
    assert.same({ "v", "one" }, { one("GETDEL", key), one("CLIENT", "GETNAME") })
    assert.same({ err = "ERR DB index is out of range" }, one("SELECT", 16))
  end)

  both("describes itself as a lone primary that never evicts", function(connect)
    local call = client(connect)
    assert.equal("master", call("ROLE")[1])
    assert.same({ "maxmemory-policy", "noeviction" }, call("CONFIG", "GET", "maxmemory-policy"))
    assert.equal("# Cluster\r\ncluster_enabled:0\r\n", call("INFO", "cluster"))
    assert.matches("\r\nrole:master\r\n", call "INFO")
    assert.same({ 0, 0, 0 }, { call("WAIT", 0, 0), call("WAIT", 1, 10), call("PUBLISH", key, "hello") })
  end)

  both("runs a transaction past a failing command, and none with a malformed one", function(connect)
    local call = client(connect)
    assert.same({ "OK", "QUEUED" }, { call "MULTI", call("SET", key, "a") })
    call("INCR", key)
    call("GETDEL", key)
    assert.same({ "OK", { err = "ERR value is not an integer or out of range" }, "a" }, call "EXEC")
    call "MULTI"
    call("SET", key, "b")
    assert.same({ err = "ERR wrong number of arguments for 'get' command" }, call "GET")
    assert.same({ err = "EXECABORT Transaction discarded because of previous errors." }, call "EXEC")
    assert.same({ false, { err = "ERR EXEC without MULTI" } }, { call("GET", key), call "EXEC" })
  end)

  both("holds a blocking pop, and what follows it, until a push or its timeout", function(connect)
    local pusher = client(connect)
    local call, socket, receive = client(connect)
    assert.is_false(call("BLPOP", key, "0.02"))
    socket:send { "BRPOP", key .. "x", key, 0 }
    socket:send { "LPOP", key }
    pusher "PING"
    pusher("RPUSH", key, "a", "b")
    assert.same({ { key, "b" }, "a" }, { receive(), receive() })
  end)

  both("scans every member that stays, while others are removed", function(connect)
    local call, cursor, seen, pages = client(connect), "0", {}, 0
    for number = 1, 600 do
      call("HSET", key, "field" .. number, number)
    end
    repeat
      local page = call("HSCAN", key, cursor, "COUNT", 50, "MATCH", "f[h-j]eld*")
      for index = 1, #page[2], 2 do
        seen[tonumber(page[2][index + 1])] = true
        call("HDEL", key, page[2][index])
      end
      cursor, pages = page[1], pages + 1
    until cursor == "0"
    assert.same({ 600, 0, true }, { #seen, call("EXISTS", key), pages > 1 })
  end)

  both("knows a script by its SHA-1 once it is loaded", function(connect)
    local call, source = client(connect), ("return {'%s', KEYS, ARGV}"):format(key)
    local sha = native.sha1(source)
    assert.matches("^NOSCRIPT No matching script", call("EVALSHA", sha, 0).err)
    assert.equal(sha, call("SCRIPT", "LOAD", source))
    assert.same({ key, { "k" }, { "1", "b" } }, call("EVALSHA", sha, 1, "k", 1, "b"))
  end)

  for _, case in ipairs {
    { "return {1, 2.9, -2.9, true, false, 'x', {ok = 'fine'}, nil, 5}", { 1, 2, -2, 1, false, "x", "fine" } },
    { "return {redis.call('SET', KEYS[1], 'v').ok, redis.call('GET', KEYS[1] .. 'x') == false}", { "OK", 1 } },
    { "redis.call('RPUSH', KEYS[1], 6 / 2, 0.1, 2 ^ 53) return redis.call('LPOP', KEYS[1])", "3" },
    { "return redis.call('ECHO', tonumber('1893456000123456') + 1)", "1893456000123457" },
    { "return {tostring(6 / 2), 'a' .. 6 / 2 .. 'b', 1893456000123456 .. ''}", { "3", "a3b", "1.8934560001235e+15" } },
    { "return string.format('%d %s %5.1f %%%d', 7 / 2, 4 / 2, 1, '8')", "3 2   1.0 %8" },
    { "return ('%s %d'):format(4 / 2, 7 / 2)", "2 3" },
    { "return table.concat({1, 4 / 2, 0.5, 'x'}, ',')", "1,2,0.5,x" },
    { "return tostring(redis.call('INCRBY', KEYS[1], '9007199254740993') % 2)", "0" },
    { "local a = '..' .. [[ .. ]] --[[ ' ]] .. \"\\\"..\" return a -- //", '.. .. "..' },
    { "local function f(...) return select('#', ...) end return f(unpack({1, 2, 3}))", 3 },
    { "return {string.sub('abcd', 1.5, 7 / 2), ('ab'):rep(4 / 2), math.floor(7 / 2) .. ''}", { "abc", "abab", "3" } },
    { "return redis.error_reply('MINE went wrong')", { err = "MINE went wrong" } },
    { "return redis.status_reply('FINE')", "FINE" },
    {
      "redis.call('SET', KEYS[1], 'v') return {redis.pcall('INCR', KEYS[1])}",
      { { err = "ERR value is not an integer or out of range" } },
    },
    { "return {pcall(redis.call, 'LSET', KEYS[1], 0, 'v')}", { false, "ERR no such key" } },
  } do
    both("evaluates " .. case[1], function(connect)
      local call = client(connect)
      assert.same(case[2], call("EVAL", case[1], 1, key))
      call("DEL", key)
    end)
  end

  for _, case in ipairs {
    { "\nredis.call('LSET', KEYS[1], 0, 'v')", "^ERR no such key script: [%x, ]*on @user_script:2%.$" },
    { "error('boom')", "^ERR user_script:1: boom script: [%x, ]*on @user_script:1%.$" },
    { "return io.read()", "user_script:1: Script attempted to access nonexistent global variable 'io'" },
    { "leak = 1", "user_script:1: Attempt to modify a readonly table" },
    { "return table.unpack({})", "attempt to call" },
    { "return 'a' .. nil", "user_script:1: attempt to concatenate a nil value" },
    { "return 7 // 2", "^ERR Error compiling script %(new function%): user_script:1: unexpected symbol" },
    { "return redis.call('GET', {})", "arguments must be strings or integers" },
    { "return redis.call('GET')", "Wrong number of args calling .*command from script" },
    { "return redis.call('MULTI')", "This %a+ command is not allowed from script" },
    { "local t = {} for i = 1, 8000 do t[i] = i end return unpack(t)", "too many results to unpack" },
  } do
    both("fails " .. case[1]:gsub("\n", ""), function(connect)
      assert.matches(case[2], client(connect)("EVAL", case[1], 1, key).err)
    end)
  end
end)
