# shellcheck shell=bash
# The last release, built from the project's history: `./dev upgrade` upgrades from it, and `./dev bench` races it.

RELEASE_COMMIT=eb18d11f84f005f2afcd623f225670271d75850b
RELEASE=$PWD/build/release-${RELEASE_COMMIT:0:7}
RELEASE_PACKAGES=(libjson-c-dev)
KEYS_COMMIT=118c7b3610e8bef3f047af29b8fd1a34da00a12c

has_release() {
  git cat-file -e "$RELEASE_COMMIT^{commit}" 2>/dev/null
}

require_release() {
  has_release || {
    say "release 0.1.0 is commit ${RELEASE_COMMIT:0:7}, and this copy of the project has no history with it:" \
      "use a full clone, or run \`git fetch --unshallow\`"
    return 1
  }
}

# build_commit COMMIT FOLDER leaves its files in FOLDER, and its program in FOLDER/build. A second call finds nothing to do.
build_commit() {
  if [[ ! -d $2 ]]; then
    # The folder gets its name last, so that an interrupted run leaves nothing that looks whole.
    rm -rf "$2.part"
    mkdir -p "$2.part"
    git archive "$1" | tar -x -C "$2.part"
    mv "$2.part" "$2"
  fi
  say "building ${2#"$PWD"/}"
  # It is optimised as the release's package was, or the benchmark would flatter us.
  quietly cmake -S "$2" -B "$2/build" -DCMAKE_BUILD_TYPE=Release "-DCMAKE_C_FLAGS_RELEASE=-O2 -DNDEBUG"
  quietly cmake --build "$2/build" --target moonpost --parallel "$(nproc)"
}

build_release() {
  install_packages "${RELEASE_PACKAGES[@]}"
  build_commit "$RELEASE_COMMIT" "$RELEASE"
  export MOONPOST_TEST_RELEASE=$RELEASE
}

# `./dev bench keys` counts what the commit that brought keys costs a consumer that has none.
build_around_keys() {
  build_commit "$KEYS_COMMIT^" "$PWD/build/before-keys"
  build_commit "$KEYS_COMMIT" "$PWD/build/with-keys"
}
