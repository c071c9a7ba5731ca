#!/usr/bin/env bash
# Builds the policies, with setup.sh's own Rust if the system's could not get the wasm target.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/.tools/rust-wasm/bin:$PATH exec policies/build.sh
