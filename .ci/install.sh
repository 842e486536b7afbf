# shellcheck shell=bash
# How ./dev gets what it lacks: Debian's packages into the system, and everything else into build/.

TOOLS=$PWD/build/tools

say() {
  echo "dev: $*" >&2
}

# Shows a command's output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || {
    echo "$output" >&2
    say "failed: $*"
    return 1
  }
}

# Runs as root. Debian starts a server when it installs one unless policy-rc.d forbids it, so for the time of the
# installation ours stands in for whatever policy the machine has.
apt_install() (
  set -e
  policy=/usr/sbin/policy-rc.d
  if [[ -e $policy || -L $policy ]]; then
    mv "$policy" "$policy.before-moonpost"
    trap 'mv -f "$policy.before-moonpost" "$policy"' EXIT
  else
    trap 'rm -f "$policy"' EXIT
  fi
  trap 'exit 130' INT TERM HUP
  printf '#!/bin/sh\nexit 101\n' >"$policy"
  chmod 755 "$policy"
  export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
  fresh=()
  for service in epmd rabbitmq-server redis-server postgresql pgbouncer mariadb prometheus; do
    [[ -e /lib/systemd/system/$service.service ]] || fresh+=("$service")
  done
  apt-get update
  apt-get install -y --no-install-recommends --no-upgrade "$@" </dev/null
  # Nor should a server that only we wanted come up at the next boot.
  for service in "${fresh[@]}"; do
    { systemctl disable "$service" || update-rc.d "$service" disable; } &>/dev/null || true
  done
)

install_packages() {
  if ! command -v apt-get >/dev/null; then
    say "this is not Debian, so see to the equivalents of these yourself: $*"
    return
  fi
  local package installed missing=() as_root=()
  installed=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' "$@" 2>/dev/null || true)
  for package in "$@"; do
    grep -qxF "installed $package" <<<"$installed" || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "installing with apt-get, which may take some minutes: ${missing[*]}"
  if ((EUID != 0)); then
    command -v sudo >/dev/null || {
      say "there is no sudo here: install these packages as root, and try again"
      return 1
    }
    as_root=(sudo)
  fi
  local output
  output=$("${as_root[@]}" bash -c "$(declare -f apt_install); apt_install \"\$@\"" - "${missing[@]}" 2>&1) || {
    echo "$output" >&2
    say "apt-get could not install them"
    return 1
  }
}

# install_conda NAME PACKAGE... makes build/tools/NAME, and makes it again when the list changes.
install_conda() {
  local prefix=$TOOLS/$1
  shift
  [[ $(cat "$prefix/.wanted" 2>/dev/null) != "$*" ]] || return 0
  command -v micromamba >/dev/null || {
    say "$* must come from conda-forge: install micromamba, and try again"
    return 1
  }
  say "installing $* from conda-forge into ${prefix#"$PWD"/}"
  rm -rf "$prefix"
  quietly micromamba create -y -p "$prefix" --override-channels -c conda-forge "$@"
  echo "$*" >"$prefix/.wanted"
}

# install_npm FOLDER MANIFEST puts what a package.json names into FOLDER/node_modules.
install_npm() {
  command -v npm >/dev/null || install_packages nodejs npm
  [[ $(cat "$1/.wanted" 2>/dev/null) != "$2" ]] || return 0
  say "installing npm packages into ${1#"$PWD"/}"
  mkdir -p "$1"
  echo "$2" >"$1/package.json"
  quietly npm install --prefix "$1" --no-package-lock --no-audit --no-fund --ignore-scripts
  echo "$2" >"$1/.wanted"
}

# The programs that the benchmark compares Moonpost with.
build_peers() {
  install_npm "$PWD/build/peers" "$(cat spec/bench/peers/package.json)"
  quietly cc -O2 -pthread spec/bench/peers/ceiling.c -lrabbitmq -o build/peers/ceiling
  quietly cc -O2 -pthread spec/bench/peers/delay.c -o build/peers/delay
}
