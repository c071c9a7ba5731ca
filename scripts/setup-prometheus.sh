#!/usr/bin/env bash
# Installs Prometheus, which scrapes `fencepost metrics` in the tests.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

has prometheus || [[ -x .tools/prometheus/bin/prometheus ]] ||
    conda_install prometheus prometheus ||
    system_install prometheus golang-github-prometheus
