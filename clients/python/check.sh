#!/usr/bin/env bash
# check.sh lint            ruff on all the Python in the repository, mypy on its source
# check.sh test [ARG...]   pytest against real servers; the module must have been built
set -euo pipefail
cd "$(dirname "$0")/../.."
config=clients/python/pyproject.toml
bin=.tools/venv/bin
# Worktrees may share .tools, whose venv has the client of whichever checkout made it.
export PYTHONPATH=$PWD/clients/python/src

case ${1:-} in
lint)
    scripts/setup.sh python
    $bin/ruff check --no-cache --config $config .
    $bin/ruff format --no-cache --config $config --check --exclude '*.md' .
    $bin/mypy --cache-dir .tools/mypy --config-file $config clients/python/src examples
    ;;
test)
    scripts/setup.sh python servers node
    $bin/pytest -q -p no:cacheprovider clients/python "${@:2}"
    ;;
*)
    echo "usage: $0 lint | test [pytest arguments]" >&2
    exit 2
    ;;
esac
