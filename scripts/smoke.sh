#!/usr/bin/env bash
# Smoke-tests the built module on other server versions, which it installs in .tools/.
#
#   scripts/smoke.sh [SERVER...]     such as redis-7.2.11; by default, those below
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

# From conda-forge: the newest patch of each minor that `make test` lacks, the oldest 7.0, and its
# nearest on each side of the oldest supported version.
servers=(redis-6.2.6 redis-7.0.0 redis-7.0.4 redis-7.0.10 redis-7.2.11 redis-7.4.7 redis-8.6.2 valkey-9.0.3)
(($#)) && servers=("$@")

is_supported() { [[ $1 == valkey-* ]] || printf '%s\n' 7.0.5 "${1#redis-}" | sort -CV; }

failed=()
for server in "${servers[@]}"; do
    scripts/setup.sh "$server"
    tests=is_refused
    is_supported "$server" && tests=supported_server::
    say "testing $server"
    FENCEPOST_SERVER=$PWD/.tools/$server/bin/${server%-*}-server \
        cargo test -q --release --workspace --locked --test versions -- --ignored "$tests" ||
        failed+=("$server")
done
((${#failed[@]} == 0)) || die "failed on ${failed[*]}"
say "passed on ${servers[*]}"
