-- The second half of `./dev image`: uses the image that .ci/image.sh has built.

local json = require("moonpost.native").json
local support = require "spec.support"

local SLOW = [[
local moonpost = require "moonpost"
return function(msg)
  local status <close> = assert(io.open "/proc/self/status")
  local pid, uid = status:read("a"):match "\nPid:%s*(%d+).-\nUid:%s*(%d+)"
  moonpost.log.info(("began as process %s and user %s"):format(pid, uid))
  moonpost.sleep "2s"
  msg:write("INCR", "handled:" .. msg.id)
end
]]

local function ok(argv)
  local result = support.run(argv, { timeout = 300 })
  assert.equal(0, result.status, result.stdout .. result.stderr)
  return (result.stdout:gsub("%s+$", ""))
end

-- Does what an engine does with an image's settings: new namespaces, its root, its user, its folder and its entry point.
local function container_of(image)
  local config = json.decode(ok { "buildah", "inspect", "--type", "image", image }).OCIv1.config
  local root = ok { "buildah", "mount", ok { "buildah", "from", "--pull-never", image } }
  return function(mount, ...)
    local enter = [[
root=$1 folder=$2 user=$3 mount=$4; shift 4
mount -t proc proc "$root/proc" && mount --rbind /dev "$root/dev" &&
  { [ -z "$mount" ] || mount --bind "$mount" "$root$folder"; } &&
  exec chroot --userspec="$user" "$root" env --chdir="$folder" "$@"]]
    local argv = { "unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-c", enter, "-", root }
    for _, words in ipairs {
      { config.WorkingDir, config.User, mount or "" },
      config.Entrypoint,
      ... and { ... } or config.Cmd,
    } do
      table.move(words, 1, #words, #argv + 1, argv)
    end
    return argv
  end
end

local function serves(command, mount, id)
  local env = { MOONPOST_AMQP_URL = support.servers.amqp_url(), MOONPOST_REDIS_URL = support.servers.redis_url() }
  local worker = support.start(command(mount), { env = env })
  worker:await " ready "
  assert.equal(0, support.run(command(mount, "send", "order.created", "{}", "--id", id), { env = env }).status)
  assert.same({ "1", "10001" }, { worker:await "began as process (%d+) and user (%d+)" })
  ok { "kill", "-TERM", support.read(("/proc/%d/task/%d/children"):format(worker.pid, worker.pid)):match "%d+" }
  assert.equal(0, worker:wait())
  assert.equal("1", support.redis(env.MOONPOST_REDIS_URL)("GET", "handled:" .. id))
end

it("makes, tests and runs an app, as a mount and as a layer, and finishes a handler on SIGTERM", function()
  local folder, command = support.folder(), container_of "moonpost"
  ok { "chown", "10001", folder }
  ok { "chmod", "755", folder }
  ok(command(folder, "new", "."))
  assert.matches("3 successes", ok(command(folder, "test")))
  support.write(folder .. "/handlers/thanks.lua", SLOW)
  serves(command, folder, "mounted")

  local recipe = support.write(support.folder() .. "/Containerfile", "FROM moonpost\nCOPY . /app\n")
  ok { "buildah", "bud", "--pull-never", "-f", recipe, "-t", "shop", folder }
  serves(container_of "shop", nil, "layered")
end)
