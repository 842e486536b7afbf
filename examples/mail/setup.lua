-- moonpost exec setup.lua

require("failed_message").create()
