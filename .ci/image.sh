# shellcheck shell=bash
# `./dev image`: builds examples/container/Containerfile without a daemon or a registry.

# The base stands in for debian:12-slim. It is kept, since it takes minutes to make.
make_base() {
  local base=$1 mirror
  [[ ! -e $base/.complete ]] || return 0
  # shellcheck disable=SC2016 # apt-get expands this.
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Codename: bookworm' | head -n 1)
  say "making a Debian 12 base in ${base#"$PWD"/}"
  rm -rf "$base"
  quietly unshare --mount debootstrap --variant=minbase bookworm "$base" "$mirror"
  rm -rf "$base"/var/cache/apt/archives/*.deb "$base"/var/lib/apt/lists/* "$base"/usr/share/{doc,man,locale}/*
  touch "$base/.complete"
}

# Leaves the image "moonpost" in a store of its own, which CONTAINERS_STORAGE_CONF then names.
build_image() {
  local store=$PWD/build/image/store container
  ((EUID == 0)) || {
    say "debootstrap and chroot need root: run this with sudo"
    return 1
  }
  make_base "$PWD/build/image/base"
  rm -rf "$store"
  mkdir -p "$store"
  export BUILDAH_ISOLATION=chroot CONTAINERS_STORAGE_CONF=$store/storage.conf
  printf '[storage]\ndriver = "vfs"\ngraphroot = "%s/images"\nrunroot = "%s/run"\n' "$store" "$store" >"$CONTAINERS_STORAGE_CONF"
  container=$(buildah from scratch)
  quietly buildah add "$container" build/image/base /
  quietly buildah commit --rm "$container" base
  say "building the image"
  quietly buildah bud --pull-never --build-arg BASE=base -f examples/container/Containerfile -t moonpost .
  buildah images --format '{{.Name}} {{.Size}}'
}
