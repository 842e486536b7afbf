-- `moonpost resume`.

return require("moonpost.cli.pause").opposite
