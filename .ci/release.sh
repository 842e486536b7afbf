# shellcheck shell=bash
# The last release, built from the project's history: `./dev upgrade` upgrades from it, and `./dev bench` races it.

RELEASE_COMMIT=eb18d11f84f005f2afcd623f225670271d75850b
RELEASE=$PWD/build/release-${RELEASE_COMMIT:0:7}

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

# Leaves the release's files in $RELEASE, and its program in $RELEASE/build. A second call finds nothing to do.
build_release() {
  install_packages libjson-c-dev
  if [[ ! -d $RELEASE ]]; then
    # The folder gets its name last, so that an interrupted run leaves nothing that looks whole.
    rm -rf "$RELEASE.part"
    mkdir -p "$RELEASE.part"
    git archive "$RELEASE_COMMIT" | tar -x -C "$RELEASE.part"
    mv "$RELEASE.part" "$RELEASE"
  fi
  say "building the release in ${RELEASE#"$PWD"/}"
  # It is optimised as its package was, or the benchmark would flatter us.
  quietly cmake -S "$RELEASE" -B "$RELEASE/build" -DCMAKE_BUILD_TYPE=Release "-DCMAKE_C_FLAGS_RELEASE=-O2 -DNDEBUG"
  quietly cmake --build "$RELEASE/build" --target moonpost --parallel "$(nproc)"
  export MOONPOST_TEST_RELEASE=$RELEASE
}
