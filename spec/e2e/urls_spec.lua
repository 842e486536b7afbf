local Shop = require "spec.e2e.shop"
local host = require "moonpost.host"
local native = require "moonpost.native"
local support = require "spec.support"

describe("a server's URL", function()
  local PASSWORD = "secret/#?@:é"
  local encoded = native.url_encode(PASSWORD)
  local rabbitmq, redis, ipv6_port, shop

  setup(function()
    ipv6_port = host.system.free_port()
    rabbitmq = support.servers.rabbitmq { config = { "listeners.tcp.2 = ::1:" .. ipv6_port }, password = PASSWORD }
    redis = support.servers.redis { password = PASSWORD }
  end)

  before_each(function()
    local env = { MOONPOST_AMQP_URL = rabbitmq.url, MOONPOST_REDIS_URL = redis.url, MOONPOST_LOG_LEVEL = "debug" }
    shop = Shop.new { env = env, amqp_url = rabbitmq.url, redis_url = redis.url }
  end)

  local function send(variable, url)
    local result = shop:run("send", "job", "{}", { env = { ["MOONPOST_" .. variable .. "_URL"] = url } })
    assert.not_matches("secret", result.stdout .. result.stderr)
    return result
  end

  it("means the vhost / by no path, /, // and /%2F, and reaches [::1] and localhost", function()
    local login = "amqp://guest:" .. encoded
    local urls = { login .. "@[::1]:" .. ipv6_port, login .. "@localhost:" .. rabbitmq.port }
    for _, path in ipairs { "", "/", "//", "/%2F" } do
      urls[#urls + 1] = rabbitmq.url .. path
    end
    for _, url in ipairs(urls) do
      assert.matches("^sent", send("AMQP", url).stdout)
    end
    assert.equal(#urls, (shop.broker:depth(shop.name .. ".work")))
  end)

  it("names another vhost by its path", function()
    local refused = send("AMQP", rabbitmq.url .. "/prod")
    assert.equal(1, refused.status)
    assert.matches("vhost.*prod", refused.stderr)
    assert(rabbitmq:ctl("add_vhost", "prod"))
    assert(rabbitmq:ctl("set_permissions", "-p", "prod", "guest", ".*", ".*", ".*"))
    assert.equal(0, send("AMQP", rabbitmq.url .. "/prod").status)
    assert.equal(1, (support.amqp(rabbitmq.url .. "/prod"):depth(shop.name .. ".work")))
  end)

  it("gets a hint for a raw password, which is never shown", function()
    for character in ("/#?@é"):gmatch(utf8.charpattern) do
      for variable, form in pairs { AMQP = "amqp://guest:%s@127.0.0.1:%d", REDIS = "redis://:%s@127.0.0.1:%d" } do
        local port = variable == "AMQP" and rabbitmq.port or redis.port
        local result = send(variable, form:format("secret" .. character .. "secret", port))
        assert.equal(1, result.status)
        assert.matches("MOONPOST_" .. variable .. "_URL: .*percent%-encoded", result.stderr)
      end
    end
  end)

  it("with a wrong password or scheme ends the command, and names the cause", function()
    for _, case in ipairs {
      { "AMQP", "amqp://guest:secret@127.0.0.1:" .. rabbitmq.port, "RabbitMQ.*ACCESS_REFUSED" },
      { "REDIS", "redis://:secret@127.0.0.1:" .. redis.port, "Redis.*WRONGPASS" },
      { "REDIS", "redis://127.0.0.1:" .. redis.port, "Redis.*NOAUTH" },
      { "AMQP", redis.url, "MOONPOST_AMQP_URL: .*amqp://" },
      { "REDIS", false, "MOONPOST_REDIS_URL: not set" },
    } do
      local result = shop:run("run", { env = { ["MOONPOST_" .. case[1] .. "_URL"] = case[2] } })
      assert.equal(1, result.status)
      assert.matches(case[3], result.stderr)
      assert.not_matches("secret", result.stderr)
    end
  end)
end)
