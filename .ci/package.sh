# shellcheck shell=bash
# `./dev package`, and its check, which changes nothing outside a scratch folder.

package() {
  say "building the package"
  mkdir -p build
  rm -f build/moonpost_*.deb
  quietly cmake -S . -B build-package -DCMAKE_BUILD_TYPE=Release
  quietly cmake --build build-package --parallel "$(nproc)"
  (umask 022 && cd build-package && quietly cpack)
  mv build-package/moonpost_*.deb build
  ls build/moonpost_*.deb
}

# await_text FILE TEXT waits for as long as the worker lives, and for at most two minutes.
await_text() {
  local deadline=$((SECONDS + 120))
  until grep -qF "$2" "$1"; do
    if ((SECONDS > deadline)) || ! kill -0 "$worker" 2>/dev/null; then
      cat "$1" >&2
      say "the worker never logged \"$2\""
      return 1
    fi
    sleep 0.1
  done
}

# What a new user does with the program under a prefix. It leaves an app in the folder named second.
try_installed() (
  PATH=$1/bin:$PATH
  unset "${!MOONPOST_@}" "${!LUA_@}"
  quietly moonpost new "$2"
  cd "$2" || exit
  quietly moonpost test
  quietly busted
  moonpost dev 2>"$2.log" &
  worker=$!
  trap 'kill "$worker" 2>/dev/null && wait "$worker"' EXIT
  await_text "$2.log" " ready "
  quietly moonpost send order.created '{"id": 1, "customer": "Ada"}'
  await_text "$2.log" "Thank you, Ada!"
  trap - EXIT
  kill "$worker"
  wait "$worker"
)

check_dependencies() {
  local depends library
  depends=" $(dpkg-deb --field "$1" Depends),"
  for library in $(objdump -p "$2/bin/moonpost" "$2/lib/lua/5.4/moonpost/native.so" | awk '$1 == "NEEDED" { print $2 }'); do
    dpkg-query --search "*/$library" | cut -d: -f1 | sed 's/.*/ &[ ,]/' | grep -qf - <(echo "$depends") || {
      say "the package does not depend on what provides $library"
      return 1
    }
  done
  quietly apt-get install --simulate --no-install-recommends "$1"
}

# Each of these tools exits with 0 after a mere warning, so any word from it fails.
silent() {
  local output
  if ! output=$("$@" 2>&1) || [[ $output ]]; then
    echo "$output" >&2
    say "failed: $*"
    return 1
  fi
}

# shellcheck disable=SC2016 # Other shells expand these.
check_extras() {
  local share=$1/share offered
  silent systemd-analyze verify --man=no "$1/lib/systemd/system/moonpost@.service"
  zcat "$share/man/man1/moonpost.1.gz" | silent groff -man -ww -z
  silent zsh -n "$share/zsh/site-functions/_moonpost"
  offered=$(bash -c 'source "$0"; COMP_WORDS=(moonpost failed rep) COMP_CWORD=2; _moonpost; echo "${COMPREPLY[*]}"' \
    "$share/bash-completion/completions/moonpost")
  quietly test "$offered" = replay
  offered=$(HOME=$scratch fish --no-config -c 'source $argv[1]; complete -C "moonpost reload --te"' \
    "$share/fish/vendor_completions.d/moonpost.fish")
  quietly test "${offered%%$'\t'*}" = --test
}

# An editor finds nothing wrong in a new app, and flags each of a few slips.
check_types() {
  local report slip check=("$TOOLS/types/bin/lua-language-server" --check="$1" --checklevel=Warning
    --logpath="$scratch/types" --metapath="$scratch/meta")
  quietly "${check[@]}"
  sed -i 's/retry =/retries =/' "$1/app.lua"
  sed -i 's/msg:write/msg:wrote/; s/moonpost\.log/moonpost.logs/' "$1/handlers/thanks.lua"
  sed -i 's/t:advance "1h"/t:advance(3600)/' "$1/spec/thanks_spec.lua"
  report=$("${check[@]}" 2>&1 || true)
  for slip in "no such key" "\`wrote\`" "\`logs\`" thanks_spec.lua; do
    grep -qF "$slip" <<<"$report" || {
      say "lua-language-server did not flag $slip"
      return 1
    }
  done
}

# Builds the last commit from a git URL, installs it both ways, deletes the clone, and then uses each installation.
check_package() {
  install_conda types "$LANGUAGE_SERVER"
  scratch=$(mktemp -d --tmpdir moonpost.XXXXXX)
  trap 'rm -rf "$scratch"' EXIT
  local clone=$scratch/clone prefix="$scratch/a prefix" unpacked=$scratch/root/usr deb=$scratch/moonpost.deb
  quietly git clone "file://$PWD" "$clone"
  "$clone/dev" package >/dev/null
  mv "$clone"/build/moonpost_*.deb "$deb"
  quietly cmake --install "$clone/build-package" --prefix "$prefix"
  rm -rf "$clone"

  say "trying the package"
  dpkg-deb --extract "$deb" "$scratch/root"
  check_dependencies "$deb" "$unpacked"
  quietly grep -F 'ExecStart="/usr/bin/moonpost"' "$unpacked/lib/systemd/system/moonpost@.service"
  try_installed "$unpacked" "$scratch/shop"

  say "trying the installation under a prefix"
  try_installed "$prefix" "$scratch/my shop"
  check_extras "$prefix"
  check_types "$scratch/my shop"
  say "both work"
}
