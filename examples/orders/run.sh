#!/usr/bin/env bash
# Installs what the example needs, starts its servers, runs it and stops them. Try --help.
set -euo pipefail
cd "$(dirname "$0")/../.."

module=${FENCEPOST_MODULE:-${CARGO_TARGET_DIR:-target}/release/libfencepost.so}
[[ -f $module ]] || make build
scripts/setup.sh any-server mariadb python
PATH=$PWD/.tools/redis-8.8/bin:$PATH:/usr/sbin:/usr/libexec \
    exec .tools/venv/bin/python -Bu examples/orders/main.py --module "$module" "$@"
