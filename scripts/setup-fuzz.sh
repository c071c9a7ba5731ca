#!/usr/bin/env bash
# Installs cargo-fuzz in .tools/, and the C++ compiler that builds libFuzzer.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

has c++ || system_install g++ gcc-c++
has cargo-fuzz || [[ -x .tools/cargo-fuzz/bin/cargo-fuzz ]] ||
    cargo install -q --locked --debug --root .tools/cargo-fuzz cargo-fuzz@0.13.2
