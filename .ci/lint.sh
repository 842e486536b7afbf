# shellcheck shell=bash
# The linters and formatters of ./dev. Any warning fails.

LANGUAGE_SERVER=lua-language-server=3.17.1

# The project's files that match these patterns, new ones included, each ended by a zero byte.
sources() {
  local file
  git ls-files -z --cached --others --exclude-standard -- "$@" | while IFS= read -r -d '' file; do
    [[ ! -f $file ]] || printf '%s\0' "$file"
  done
}

# conda-forge's StyLua is built without Lua 5.4, so this is its makers' own package.
stylua() {
  install_npm "$TOOLS/stylua" '{ "dependencies": { "@johnnymorganz/stylua-bin": "2.5.2" } }' &&
    sources '*.lua' .busted .luacheckrc | xargs -0 "$TOOLS/stylua/node_modules/.bin/stylua" "$@"
}

lint_stylua() {
  stylua --check
}

prettier() {
  install_npm "$TOOLS/prettier" '{ "dependencies": { "prettier": "3.6.2" } }' &&
    sources 'scripts/*.js' 'spec/e2e/dashboard/*.mjs' |
    xargs -0 "$TOOLS/prettier/node_modules/.bin/prettier" --print-width 120 --log-level warn "$@"
}

lint_prettier() {
  prettier --check
}

lint_luacheck() {
  luacheck --quiet --no-color --codes .
}

lint_layers() {
  sources 'scripts/moonpost/*.lua' | xargs -0 lua5.4 .ci/layers.lua
}

lint_shellcheck() {
  sources dev .ci/run '*.sh' runtime/package/postinst runtime/package/prerm | xargs -0 shellcheck --external-sources
}

lint_clang-format() {
  sources '*.c' '*.cpp' '*.h' | xargs -0 clang-format --dry-run --Werror
}

lint_clang-tidy() {
  sources '*.c' '*.cpp' | xargs -0 -n 1 -P "$(nproc)" clang-tidy -p build --quiet --warnings-as-errors='*' 2>&1 |
    sed '/^[0-9]* warnings\? generated\.$/d'
}

lint_lua-language-server() {
  install_conda types "$LANGUAGE_SERVER" &&
    "$TOOLS/types/bin/lua-language-server" --check="$PWD" --checklevel=Warning \
      --logpath="$TOOLS/types/log" --metapath="$TOOLS/types/meta" |
    tr '\r' '\n' | sed -E 's/\x1b\[[0-9]*m//g; /^(Initializing|[>=]{20}| *$)/d'
}

# Runs the linters named, or all of them, and goes on after a failure so that one run shows everything.
lint() {
  local linter failed=()
  (($#)) || set -- luacheck layers stylua prettier shellcheck clang-format clang-tidy lua-language-server
  for linter in "$@"; do
    say "$linter"
    "lint_$linter" || failed+=("$linter")
  done
  ((${#failed[@]} == 0)) || {
    say "lint failed: ${failed[*]}"
    return 1
  }
}

format() {
  stylua --verify
  prettier --write
  sources '*.c' '*.cpp' '*.h' | xargs -0 clang-format -i
}
