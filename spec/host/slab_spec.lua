-- The cases are in slab.c. It is built here with the sanitizers, so that every run of the suite checks the poisoning.

local support = require "spec.support"

describe("the slab", function()
  local program

  setup(function()
    program = support.folder() .. "/slab"
    local command = "cc -O1 -D_GNU_SOURCE -I. -fsanitize=address,undefined -fno-sanitize-recover=all"
      .. ' spec/host/slab.c runtime/slab.c -o "$0"'
    local built = support.run { "sh", "-c", command, program }
    assert(built.status == 0, built.stderr)
  end)

  for _, case in ipairs {
    { "apart", "keeps blocks of every size aligned and apart while they come and go" },
    { "order", "hands out blocks in address order, however they were freed" },
    { "gaps", "fills the gaps in its pages before it grows" },
    { "exhausted", "refuses when the kernel does, and then serves one size from pages that another has emptied" },
    { "returned", "gives most of a burst's memory back to the kernel" },
  } do
    it(case[2], function()
      assert.same({ status = 0, stdout = "", stderr = "" }, support.run { program, case[1] })
    end)
  end

  it("lets AddressSanitizer see a write to a freed block, or past the end of one", function()
    for _, case in ipairs { "write_freed", "write_past" } do
      -- A report on stderr would fail the spec.
      local result = support.run { "sh", "-c", '"$0" "$1" 2>&1', program, case }
      assert.matches("AddressSanitizer: use%-after%-poison", result.stdout)
    end
  end)
end)
