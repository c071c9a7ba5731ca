#!/usr/bin/env bash
# Makes .tools/venv, with the Python client installed in place and the tools that check it.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

inputs=(clients/python/pyproject.toml clients/python/requirements-dev.txt)
stamp=.tools/venv/installed-from
cat "${inputs[@]}" | cmp -s - "$stamp" && exit

python3 -c 'import ensurepip' 2>/dev/null || system_install python3-venv python3
say "installing the Python tools in .tools/venv"
python3 -m venv .tools/venv
.tools/venv/bin/pip install -q --disable-pip-version-check -r "${inputs[1]}" -e clients/python
cat "${inputs[@]}" >"$stamp"
