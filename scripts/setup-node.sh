#!/usr/bin/env bash
# Installs Node.js, and ioredis for the test of the recipe in docs/protocol.md.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

has npm || system_install npm npm
[[ -d clients/ioredis/node_modules/ioredis ]] ||
    npm ci --prefix clients/ioredis --silent --no-audit --no-fund
