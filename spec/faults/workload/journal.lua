-- Appends to the files that the tally reads. An entry is one unbuffered write, so a process that is killed loses none.

local files = {}

return function(name, entry)
  if not files[name] then
    files[name] = assert(io.open(name, "ab"))
    files[name]:setvbuf "no"
  end
  assert(files[name]:write(entry))
end
