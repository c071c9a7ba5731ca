#!/usr/bin/env bash
# Runs a server with the module in the foreground, on loopback only, with its data in target/run.
#
#   scripts/run.sh PORT [SERVER_ARGUMENT...]
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

port=${1:?usage: $0 PORT [SERVER_ARGUMENT...]}
shift
target=$(realpath "${CARGO_TARGET_DIR:-target}")

scripts/setup.sh any-server
mkdir -p "$target/run"
say "starting on 127.0.0.1:$port. In another terminal: make cli PORT=$port"
PATH=$PWD/.tools/redis-8.8/bin:$PATH exec redis-server --bind 127.0.0.1 --port "$port" \
    --dir "$target/run" --dbfilename "$port.rdb" --loadmodule "$target/release/libfencepost.so" "$@"
