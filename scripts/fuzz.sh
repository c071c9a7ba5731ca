#!/usr/bin/env bash
# Runs each fuzz target in fuzz/, or the named ones, for FUZZ_SECONDS (60).
#
#   scripts/fuzz.sh [TARGET...]
#
# The corpus grows in fuzz/corpus/, and an input that fails is saved in fuzz/artifacts/.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

scripts/setup.sh rust fuzz
PATH=$PWD/.tools/cargo-fuzz/bin:$PATH
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-target}/fuzz

# The code is safe Rust, so it needs no sanitizer, and so no nightly toolchain.
flags=(--sanitizer none --release --debug-assertions)
(($#)) || set -- $(cargo fuzz list)

failed=()
for target; do
    say "fuzzing $target"
    inputs=("fuzz/corpus/$target")
    mkdir -p "${inputs[0]}"
    [[ -d fuzz/seeds/$target ]] && inputs+=("fuzz/seeds/$target")
    cargo fuzz run "${flags[@]}" "$target" "${inputs[@]}" -- -dict=fuzz/words.dict \
        -max_total_time="${FUZZ_SECONDS:-60}" -timeout=10 -len_control=0 -max_len=2048 || failed+=("$target")
done
((${#failed[@]} == 0)) || die "failed: ${failed[*]}"
