#!/usr/bin/env bash
# Installs MariaDB's server for examples/orders. Debian's -core package sets up no system service.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

PATH=$PATH:/usr/sbin:/usr/libexec has mariadbd || system_install mariadb-server-core mariadb-server
