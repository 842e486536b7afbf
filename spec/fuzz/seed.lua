-- Writes each target's seeds into a corpus under the folder given, and prints the targets' names.

local host = require "moonpost.host"

local corpus = ...
for name, target in pairs(require "spec.fuzz.targets") do
  assert(host.files.make_folder(corpus .. "/" .. name))
  for index, seed in ipairs(target.seeds) do
    local file <close> = assert(io.open(("%s/%s/seed%d"):format(corpus, name, index), "wb"))
    assert(file:write(seed))
  end
  print(name)
end
