#!/usr/bin/env bash
# Installs etcd, ZooKeeper and their Python clients, which `make bench` compares against.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

has etcd || system_install etcd-server etcd
exists /usr/share/java/zookeeper.jar || system_install zookeeper zookeeper

venv=.tools/bench-peers
if [[ ! -e $venv/ready ]]; then
    python3 -c 'import ensurepip' 2>/dev/null || system_install python3-venv python3
    say "installing the peers' Python clients"
    python3 -m venv "$venv"
    # etcd3's generated code needs the older protobuf.
    "$venv/bin/pip" install -q --disable-pip-version-check etcd3==0.12.0 'protobuf<3.21' kazoo redis
    touch "$venv/ready"
fi
