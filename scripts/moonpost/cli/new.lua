-- `moonpost new`: starts an app from the files in moonpost/template.

local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local output = require "moonpost.cli.output"
local text = require "moonpost.text"

-- A queue's name holds the app's, a consumer's and a wait, within 255 bytes.
local NAME_BYTES = 60

---@param path string
---@return string
local function lua_string(path)
  return ("%q"):format(path)
end

---@param path string
---@return string
local function json_string(path)
  return assert(json.encode(text.utf8(path)))
end

---@type { [1]: string, template: string?, quote: (fun(path: string): string)? }[]
local FILES = {
  { "app.lua" },
  { "handlers/thanks.lua" },
  { "spec/thanks_spec.lua" },
  { "README.md" },
  { ".busted", template = "busted.in", quote = lua_string },
  { ".luarc.json", template = "luarc.json.in", quote = json_string },
}

local new = {}

---@param parser any
function new.define(parser)
  parser:argument("folder", "A folder that is new or empty. The app is named after it."):argname "DIR"
  parser:flag("--json", "Print the result as JSON.")
end

---@param folder string An absolute path.
---@return string name One that app.lua accepts, and RabbitMQ too.
local function name_for(folder)
  local name = text.utf8(folder:match "[^/]*$"):gsub("\xC2[\x80-\xA0]", " "):gsub("[^%w_\x80-\xFF]+", "-")
  name = name:gsub("^%-", "")
  if #name > NAME_BYTES then
    name = name:sub(1, utf8.offset(name, 0, NAME_BYTES + 1) - 1)
  end
  name = name:gsub("%-$", "")
  -- RabbitMQ keeps names that begin with "amq." to itself.
  return name == "" and "app" or name == "amq" and "amq-app" or name
end

---@param host moonpost.Host
---@param folder string
---@param name string
local function write_files(host, folder, name)
  for _, entry in ipairs(FILES) do
    local path, quote = folder .. "/" .. entry[1], entry.quote or tostring
    local values = { NAME = name, SCRIPTS = quote(host.system.scripts), LIBRARIES = quote(host.system.libraries) }
    local template <close> =
      assert(io.open(host.system.scripts .. "/moonpost/template/" .. (entry.template or entry[1])))
    host.files.make_folder(path:match "^(.*)/")
    local file <close>, reason = io.open(path, "wb")
    if file then
      reason = select(2, file:write((template:read("a"):gsub("@(%u+)@", values)))) or select(2, file:flush())
    end
    if reason then
      errors.raise("unavailable", "cannot write %s: %s", entry[1], reason)
    end
  end
end

---@param word string
---@return string
local function for_shell(word)
  word = word:gsub("^%-", "./-")
  return word:find "[^%w_./\x80-\xFF-]" and "'" .. word:gsub("'", [['\'']]) .. "'" or word
end

---@param loop moonpost.Loop
---@param args table
function new.run(loop, args)
  local files, given = loop.host.files, args.folder
  local kind = files.kind(given)
  if given == "" then
    errors.raise("usage", "the folder's name is empty (try `moonpost new shop`)")
  elseif kind and kind ~= "folder" then
    errors.raise("invalid", "%s is a file (name a folder that is new or empty)", given)
  end
  local made, reason = files.make_folder(given)
  local entries, unreadable = files.list(given)
  if not (made and entries) then
    errors.raise("unavailable", "%s", reason or unreadable)
  elseif entries[1] then
    errors.raise("invalid", "%s is not empty: it holds %s (name a folder that is new or empty)", given, entries[1])
  end
  local folder = assert(files.absolute(given))
  local name = name_for(folder)
  write_files(loop.host, folder, name)

  if args.json then
    local written = json.array {}
    for index, entry in ipairs(FILES) do
      written[index] = entry[1]
    end
    return output.json { app = name, folder = text.utf8(folder), files = written }
  end
  output.line("Made app %s in %s. Next:", name, given)
  output.line ""
  if folder ~= files.absolute "." then
    output.line("  cd %s", for_shell(given))
  end
  output.line "  moonpost test"
  output.line "  moonpost dev"
  output.line ""
  output.line "and, in another terminal in that folder:"
  output.line ""
  output.line [[  moonpost send order.created '{"id": 1, "customer": "Ada"}']]
end

return new
