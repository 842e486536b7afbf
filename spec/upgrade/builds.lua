-- The two programs of an upgrade: the last release, which `./dev upgrade` builds, and the one under test.

local builds = {}

-- The folder with the release's files.
function builds.release_folder()
  return os.getenv "MOONPOST_TEST_RELEASE" or error("this needs a build of the release: run `./dev upgrade`", 0)
end

-- The same app of spec/support, on the same servers, with every command run by the release's program, or by that of the
-- earlier commit in `folder`.
function builds.release(app, folder)
  local program, old = (folder or builds.release_folder()) .. "/build/moonpost", setmetatable({}, { __index = app })
  function old:command(...)
    local argv, options = app.command(self, ...)
    argv[1], options.env.RUN_BY_RELEASE = program, "yes"
    return argv, options
  end
  return old
end

return builds
