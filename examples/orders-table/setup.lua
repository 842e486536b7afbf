-- moonpost exec setup.lua: makes the app's own table in each of its two databases.

local sql = require("moonpost").sql

local function read(path)
  local file <close> = assert(io.open(path))
  return file:read "a"
end

sql.execute(read "shop.sql")
sql.database("books").execute(read "books.sql")
