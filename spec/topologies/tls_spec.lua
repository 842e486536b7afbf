local new_probe = require "spec.faults.probe"
local support = require "spec.support"

for _, kind in ipairs { "AMQP", "REDIS" } do
  describe(("TLS in MOONPOST_%s_URL"):format(kind), function()
    local files, server, client
    setup(function()
      files = support.certificates()
      local tls = { ca = files.ca, cert = files.server.cert, key = files.server.key, verify = true }
      server = support.servers[kind == "AMQP" and "rabbitmq" or "redis"] { tls = tls }
      client = ("certfile=%s&keyfile=%s"):format(files.client.cert, files.client.key)
    end)

    local function with(query, url)
      return { [("MOONPOST_%s_URL"):format(kind)] = (url or server.tls_url) .. "?" .. query }
    end

    local function refusal(query)
      local result = new_probe().app:run("run", { env = with(query), timeout = 20 })
      assert.equal(1, result.status)
      return result.stderr
    end

    it("carries messages, large ones too, with an own CA and a client certificate", function()
      local probe = new_probe { [kind:lower()] = server.url }
      local query = ("cacertfile=%s&%s"):format(files.ca, client)
      local worker = probe:start(with(query))
      probe.app:exec(
        [[for id = 1, 3 do moonpost.send("job", { ask = true, padding = ("x"):rep(100 ^ id // 1) }, { id = id }) end]],
        { env = with(query, (server.tls_url:gsub("localhost", "127.0.0.1"))) }
      )
      probe:await_commits(1, 2, 3)
      probe:finish(worker)
    end)

    it("refuses a certificate that the CA did not sign, or that the system does not trust", function()
      assert.matches("certificate.*cacertfile", refusal(("cacertfile=%s&%s"):format(files.other_ca, client)))
      assert.matches("certificate.*cacertfile", refusal(client))
    end)

    it("refuses a certificate for another name", function()
      local query = ("cacertfile=%s&%s&server_name_indication=elsewhere.test"):format(files.ca, client)
      assert.matches("hostname mismatch", refusal(query))
    end)

    it("names a file that it cannot read", function()
      assert.matches("missing.pem: No such file", refusal "cacertfile=missing.pem")
    end)

    it("says that the server wants a client certificate", function()
      -- With TLS 1.3 the server objects only after the handshake, and its reset can overtake the reason.
      local worker = new_probe().app:spawn("run", { env = with("cacertfile=" .. files.ca) })
      worker:await "certificate required.*certfile"
      assert.not_matches("ready", worker:log())
    end)
  end)
end
