#!/bin/sh
# Builds the stock policy and the examples into target/policies/.
# Needs Rust's wasm32-unknown-unknown target, and clang with lld.
set -eu
cd "$(dirname "$0")/.."
target=${CARGO_TARGET_DIR:-target}
out=$target/policies
mkdir -p "$out"

# Renaming is atomic, so whoever reads a module meanwhile gets a whole one.
publish() {
    cp "$1" "$out/.$2.$$"
    mv "$out/.$2.$$" "$out/$2"
}

# Memory is copied at each reset, and Rust's default stack alone is 1 MiB.
CARGO_TARGET_WASM32_UNKNOWN_UNKNOWN_RUSTFLAGS="-C link-arg=-zstack-size=65536" \
    "${CARGO:-cargo}" build --profile policy --target wasm32-unknown-unknown \
    -p fencepost-rules -p fencepost-priority
built=$target/wasm32-unknown-unknown/policy

clang --target=wasm32 -O2 -mbulk-memory -nostdlib -Wall -Wextra -Werror -Wl,--no-entry \
    -I policies/c policies/examples/readers.c -o "$built/readers.wasm"

for name in rules priority readers; do
    publish "$built/$name.wasm" "$name.wasm"
done
publish policies/examples/short.wat short.wat
