local host = require "moonpost.host"
local peer = require "spec.host.peer"
local program = require "spec.host.program"
local support = require "spec.support"

local files = host.files

local function spawn(options)
  local child, await = peer.watch(function(id)
    return host.process.spawn(id, options)
  end)
  return child, function()
    return await(child.status)[1]
  end
end

local function await_end(pid)
  support.eventually(function()
    return not host.process.alive(pid)
  end)
end

describe("the program", function()
  it("finds its scripts and its module after it has been installed and moved", function()
    local folder, build = files.absolute(support.folder()), host.system.executable:match "^(.*)/"
    assert.equal(0, support.run({ "cmake", "--install", build, "--prefix", folder .. "/old" }).status)
    assert(os.rename(folder .. "/old", folder .. "/new"))
    local argv = program.argv "print(package.searchpath('moonpost.async.task', package.path), host.system.libraries)"
    argv[1] = folder .. "/new/bin/moonpost"
    local expected = ("%s/new/share/lua/5.4/moonpost/async/task.lua\t%s/new/lib/lua/5.4\n"):format(folder, folder)
    assert.equal(expected, support.run(argv, { cwd = folder }).stdout)
    assert.equal("file", files.kind(folder .. "/new/lib/lua/5.4/moonpost/native.so"))
  end)

  it("has room for a thousand descriptors before it opens them", function()
    local status = support.run(program.argv "io.write(io.open('/proc/self/status'):read 'a')").stdout
    assert.is_true(tonumber(status:match "FDSize:%s*(%d+)") >= 1024)
  end)

  it("hears signals", function()
    local child = program.start [[
      local signal = host.system.signal(-1, "HUP")
      io.stderr:write "listening\n"
      repeat host.wait(60) until host.ready() == -1
      signal:close()
    ]]
    child:await "listening"
    child:signal "HUP"
    assert.equal(0, child:wait())
  end)

  it("reads its input from a file or a pipe", function()
    local argv = program.argv [[
      local reader = host.system.stdin(-1)
      for bytes in reader.read, reader do
        if bytes then io.write(bytes) else host.wait(60) assert(host.ready() == -1) end
      end
    ]]
    local input = host.random(300000)
    assert.is_true(support.run(argv, { input = input }).stdout == input)
    assert.is_true(
      support.run({ "sh", "-c", 'cat | "$@"', "sh", table.unpack(argv) }, { input = input }).stdout == input
    )
  end)
end)

describe("the log", function()
  it("keeps order, and is written at exit", function()
    local expected = {}
    for line = 1, 20000 do
      expected[line] = line .. "\n"
    end
    assert.is_true(program.run('for line = 1, 20000 do host.log(line .. "\\n") end').stderr == table.concat(expected))
  end)

  local FLOOD = 'for _ = 1, 20000 do host.log(("x"):rep(999) .. "\\n") end '

  -- The reader of the program's stderr starts only once the file `go` exists.
  local function behind_stuck_reader(argv)
    local script = '("$@"; touch go) 2>&1 | (until [ -e go ]; do sleep 0.02; done; cat)'
    return support.start({ "sh", "-c", script, "sh", table.unpack(argv) }, { cwd = support.folder() })
  end

  it("drops lines while its reader is stuck, and says how many", function()
    local flood = behind_stuck_reader(program.argv(FLOOD .. 'io.open("go", "w"):close() os.execute "sleep 60"'))
    support.eventually(function()
      local output, dropped = flood:output(), 0
      for count in output:gmatch "moonpost: dropped (%d+) log lines" do
        dropped = dropped + tonumber(count)
      end
      assert.is_true(dropped > 0)
      assert.equal(20000, select(2, output:gsub("x\n", "")) + dropped)
    end)
    flood:kill()
  end)

  it("does not hold up the exit for a reader that never comes", function()
    local flood = behind_stuck_reader(program.argv(FLOOD))
    flood:wait()
    assert.matches("^x+\n", flood:output())
  end)
end)

describe("a child process", function()
  it("gets its words, environment, folder and files", function()
    local folder = files.absolute(support.folder { input = "in ", output = "old " })
    local _, status = spawn {
      argv = { "sh", "-c", 'cat; echo "$1 $ADDED ${HOME-unset} $(pwd -P)"; echo bad >&2; exit 3', "sh", "a; b" },
      env = { ADDED = "new", HOME = false },
      cwd = folder,
      stdin = folder .. "/input",
      stdout = folder .. "/output",
      stderr = folder .. "/output",
    }
    assert.equal(3, status())
    assert.equal("old in a; b new unset " .. folder .. "\nbad\n", support.read(folder .. "/output"))
  end)

  it("says why it cannot start", function()
    local absent = support.folder() .. "/absent"
    assert.same(
      { nil, "cannot run " .. absent .. ": No such file or directory" },
      { host.process.spawn(0, { argv = { absent } }) }
    )
    assert.matches(absent, select(2, host.process.spawn(0, { argv = { "true" }, cwd = absent })), 1, true)
  end)

  it("is signalled as a whole group", function()
    local output = support.folder() .. "/output"
    local child, status = spawn { argv = { "sh", "-c", "sleep 60 & echo $!; wait" }, stdout = output, group = true }
    local grandchild = support.eventually(function()
      return tonumber(support.read(output))
    end)
    assert.is_true(host.process.alive(grandchild))
    child:kill "TERM"
    assert.equal(128 + 15, status())
    await_end(grandchild)
  end)

  it("ends when it is closed, or when its parent dies", function()
    local child = spawn { argv = { "sleep", "60" } }
    child:close()
    assert.is_false(host.process.alive(child.pid))

    local parent = program.start [[
      local child = host.process.spawn(1, { argv = { "sleep", "60" }, group = true })
      io.stderr:write("child " .. child.pid .. "\n")
      host.wait(60)
    ]]
    local pid = tonumber((parent:await "child (%d+)\n"))
    parent:kill()
    await_end(pid)
  end)

  it("does not disturb io.popen", function()
    spawn { argv = { "sleep", "60" } }
    local pipe = io.popen "exit 4"
    pipe:read "a"
    host.wait(0)
    assert.equal(4, select(3, pipe:close()))
  end)
end)

describe("files", function()
  it("are made, listed and removed, without following links", function()
    local folder, kept = support.folder(), support.folder { file = "" }
    assert.is_true(files.make_folder(folder .. "/a//b/"))
    assert.is_true(files.make_folder(folder .. "/a/b"))
    support.write(folder .. "/a/Z", "")
    support.run { "ln", "-s", kept, folder .. "/a/link" }
    assert.same({ "Z", "b", "link" }, files.list(folder .. "/a"))
    assert.same({ "file", "folder" }, { files.kind(folder .. "/a/Z"), files.kind(folder .. "/a/b") })
    assert.equal(files.absolute(kept), files.absolute(folder .. "/a/b/../link"))
    assert.matches("cannot make the folder .*/a/Z: File exists", select(2, files.make_folder(folder .. "/a/Z/c")))
    assert.is_true(files.remove(folder .. "/a"))
    assert.is_nil(files.kind(folder .. "/a"))
    assert.matches("No such file", select(2, files.list(folder .. "/a")))
    assert.same({ "file" }, files.list(kept))
  end)

  it("are watched for writing, renaming and removal", function()
    local folder = support.folder { old = "", doomed = "" }
    local watch, await = peer.watch(files.watch)
    assert.is_true(watch:add(folder))
    assert.matches("cannot watch", select(2, watch:add(folder .. "/absent")))
    support.start({ "sh", "-c", "echo >old; mv old new; rm doomed" }, { cwd = folder })
    for _, name in ipairs { "old", "old", "new", "doomed" } do
      assert.equal(folder .. "/" .. name, await(watch.next)[1])
    end
  end)
end)

it("keeps a free port for the server that is to listen on it", function()
  local port = host.system.free_port()
  local function python(call)
    return support.run { "python3", "-c", ("import socket; socket.%s(('127.0.0.1', %d))"):format(call, port) }
  end
  assert.matches("Address already in use", python("socket().bind").stderr)
  assert.equal(0, python("create_server").status)
end)
