local endpoints = require "moonpost.clients.endpoints"

describe("a list of URLs", function()
  it("shares the login, the vhost and the options that one of them gives", function()
    local list = endpoints.amqp "amqps://ann:pw@a, amqps://b:1/prod?heartbeat=5&cacertfile=ca.pem"
    local shared = { user = "ann", password = "pw", vhost = "prod", heartbeat = 5, tls = { ca = "ca.pem" } }
    for index, address in ipairs { { "a", 5671 }, { "b", 1 } } do
      shared.host, shared.port = table.unpack(address)
      assert.same(shared, list[index])
    end
    local first = endpoints.redis("redis://a,redis://:pw@b/2?sentinel=main&replicas=1")[1]
    assert.same({ host = "a", port = 6379, password = "pw", database = 2, sentinel = "main", replicas = 1 }, first)
  end)

  it("keeps what each gives itself, and never pairs a user with another's password", function()
    local list = endpoints.amqp "amqp://ann:pw@a/one?heartbeat=5,amqp://bob@b/%2F?heartbeat=0"
    assert.same({ host = "b", port = 5672, user = "bob", password = "", vhost = "/", heartbeat = 0 }, list[2])
  end)

  it("is refused if a password could go out both with and without TLS", function()
    local _, err = pcall(endpoints.redis, "rediss://:pw@a,redis://b")
    assert.matches("some of the URLs use TLS and some do not", err.message)
  end)
end)
