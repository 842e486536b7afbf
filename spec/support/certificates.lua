-- Test certificates, made once in a run with the openssl command.

local Process = require "spec.support.process"
local scope = require "spec.support.scope"
local scratch = require "spec.support.scratch"

local function issue(folder, name, subject, signer, names)
  local made = { cert = ("%s/%s.pem"):format(folder, name), key = ("%s/%s.key"):format(folder, name) }
  local words = "openssl req -x509 -config /dev/null -days 2 -noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    .. (" -subj /CN=%s -out %s.pem -keyout %s.key"):format(subject, name, name)
    .. " -addext basicConstraints=critical,CA:"
    .. (signer and ("FALSE -CA %s.pem -CAkey %s.key"):format(signer, signer) or "TRUE -addext keyUsage=keyCertSign")
    .. (names and " -addext subjectAltName=" .. names or "")
  local argv = {}
  for word in words:gmatch "%S+" do
    argv[#argv + 1] = word
  end
  local result = Process.run(argv, { cwd = folder })
  assert(result.status == 0, result.stderr)
  made.ca = signer and ("%s/%s.pem"):format(folder, signer)
  return made
end

-- Returns the paths of `ca` and of `other_ca`, which signed nothing, and `{ ca, cert, key }` for `server` (localhost,
-- 127.0.0.1 and ::1), `misnamed` (a server with another name) and `client`.
return function()
  return scope.once("certificates", function()
    local folder = scratch.folder()
    return {
      ca = issue(folder, "ca", "moonpost-test-ca").cert,
      other_ca = issue(folder, "other", "moonpost-other-ca").cert,
      server = issue(folder, "server", "localhost", "ca", "DNS:localhost,IP:127.0.0.1,IP:::1"),
      misnamed = issue(folder, "misnamed", "elsewhere.test", "ca", "DNS:elsewhere.test"),
      client = issue(folder, "client", "guest", "ca"),
    }
  end)
end
