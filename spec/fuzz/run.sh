#!/usr/bin/env bash
# Fuzzes under ASan and UBSan: run.sh [SECONDS [TARGET...]], by default every target for a minute. It takes clang.
# The corpus, and the input of a finding, are kept in build-fuzz/.
set -euo pipefail
cd "$(dirname "$0")/../.."

seconds=${1:-60}
shift || true
cmake -S . -B build-fuzz -DCMAKE_C_COMPILER=clang -DCMAKE_CXX_COMPILER=clang++ -DMOONPOST_FUZZ=ON >/dev/null
cmake --build build-fuzz --target moonpost-fuzz moonpost-starved >/dev/null

known=$(build-fuzz/moonpost-starved spec/fuzz/seed.lua build-fuzz/corpus)
mapfile -t targets <<<"$known"
(($# == 0)) || targets=("$@")
for target in "${targets[@]}"; do
  log=build-fuzz/$target.log
  # Leaks are looked for once, at the exit. A look after each input would take a hundred times as long as the input.
  if ! FUZZ_TARGET=$target build-fuzz/moonpost-fuzz -max_total_time="$seconds" -max_len=4096 -timeout=10 \
    -detect_leaks=0 -artifact_prefix="build-fuzz/$target-" "build-fuzz/corpus/$target" 2>"$log"; then
    tail -n 60 "$log"
    exit 1
  fi
  echo "$target: $(tail -n 1 "$log")"
done
