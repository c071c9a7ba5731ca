#!/usr/bin/env bash
# Lays out what `make build` made. The tarball is an installation under a prefix of its own.
#
#   scripts/package.sh install PREFIX | uninstall PREFIX | dist DIRECTORY
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

target=${CARGO_TARGET_DIR:-target}

# `install` replaces a file and never writes into it, so a server that has the old module loaded lives.
install_under() {
    local share=$1/share/fencepost doc=$1/share/doc/fencepost
    install -D -m 755 -t "$1/bin" "$target/release/fencepost"
    install -D -m 755 -t "$1/lib/fencepost" "$target/release/libfencepost.so"
    install -D -m 644 -t "$share" "$target/policies/rules.wasm"
    find policies -name target -prune -o -name '*.h' -exec install -D -m 644 -t "$share" {} +
    install -D -m 644 -t "$doc" README.md CHANGELOG.md LICENSE
    find docs -type f -exec install -D -m 644 {} "$doc/{}" \;
}

uninstall_from() {
    rm -rf "$1"/{bin,lib,share,share/doc}/fencepost
}

pack_into() {
    local version name
    version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
    name=fencepost-$version-linux-$(uname -m)
    rm -rf "${1:?}/$name"
    install_under "$1/$name"
    tar -C "$1" --sort=name --owner=0 --group=0 --numeric-owner -czf "$1/$name.tar.gz" "$name"
    rm -r "${1:?}/$name"
    (cd "$1" && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
    say "wrote $1/$name.tar.gz"
}

[[ $# == 2 && -n $2 ]] || die "usage: $0 install PREFIX | uninstall PREFIX | dist DIRECTORY"
# The Makefile quotes the path, so no shell has expanded the tilde of PREFIX=~/.local.
path=${2/#\~\//$HOME/}
case $1 in
install)
    install_under "$path"
    say "installed. Add to redis.conf: loadmodule $(realpath "$path")/lib/fencepost/libfencepost.so"
    ;;
uninstall) uninstall_from "$path" ;;
dist) pack_into "$path" ;;
*) die "unknown action '$1'" ;;
esac
