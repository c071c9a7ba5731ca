#!/usr/bin/env bash
# Installs what is missing of each named thing, or says what to install by hand.
#
#   scripts/setup.sh THING...
#
#   rust        checks that cargo is there
#   linters     rustfmt and clippy
#   libclang    a C compiler and libclang, for the module's bindings
#   wasm        Rust's wasm target, and clang and lld for policies in C
#   servers     redis-7.0, redis-8.8 and valkey-9.1 in .tools/, and redis-7.0.4 for the module to
#               refuse; each is a THING too, as is any other redis-X.Y.Z or valkey-X.Y.Z
#   any-server  redis-8.8, or failing that the system's Redis
#   faketime    libfaketime, for the clock tests
#
# Any other THING runs scripts/setup-THING.sh.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

has_libclang() {
    [[ -n ${LIBCLANG_PATH:-} ]] ||
        exists '/usr/lib/llvm-*/lib/libclang*.so*' '/usr/lib*/libclang.so*'
}

has_wasm_target() {
    [[ -d $(rustc --print target-libdir --target wasm32-unknown-unknown) ]]
}

setup_wasm() {
    has clang || system_install clang clang
    has wasm-ld || system_install lld lld
    has_wasm_target || [[ -x .tools/rust-wasm/bin/cargo ]] ||
        rustup target add wasm32-unknown-unknown ||
        conda_install rust-wasm rust=1.96.0 rust-std-wasm32-unknown-unknown=1.96.0 ||
        die "Rust's wasm32-unknown-unknown target is missing. Install it with rustup."
}

build_server() {
    local name=$1 family=$2 version=$3 repository=$4 source=.tools/$1-source
    say "building $family $version from source"
    rm -rf "$source"
    git -c advice.detachedHead=false clone -q --depth 1 --branch "$version" "$repository" "$source" || return
    has pkg-config || system_install pkg-config pkgconf-pkg-config
    exists /usr/include/openssl/ssl.h || system_install libssl-dev openssl-devel
    MAKEFLAGS='' make -s -C "$source/src" -j "$(nproc)" BUILD_TLS=yes PREFIX="$PWD/.tools/$name" install &&
        rm -rf "$source"
}

setup_server() {
    local name=$1 version=$2 family=${1%-*} repository=https://github.com/redis/redis
    [[ $family == redis ]] || repository=https://github.com/valkey-io/valkey
    [[ -x .tools/$name/bin/$family-server ]] ||
        conda_install "$name" "$family-server=$version" ||
        build_server "$name" "$family" "$version" "$repository" ||
        die "$family $version is missing. Put micromamba or conda on PATH and try again," \
            "or install it yourself so that .tools/$name/bin/$family-server exists."
}

setup() {
    case $1 in
    rust) has cargo || die "Rust is missing. Install 1.95 or later with rustup." ;;
    linters) { cargo fmt --version && cargo clippy --version; } &>/dev/null || rustup component add rustfmt clippy ;;
    libclang)
        has cc || system_install build-essential gcc
        has_libclang || system_install libclang-dev clang-devel
        ;;
    wasm) setup_wasm ;;
    redis-7.0) setup_server "$1" 7.0.12 ;;
    redis-8.8) setup_server "$1" 8.8.0 ;;
    valkey-9.1) setup_server "$1" 9.1.0 ;;
    redis-*.*.* | valkey-*.*.*) setup_server "$1" "${1#*-}" ;;
    servers) for server in redis-7.0 redis-8.8 valkey-9.1 redis-7.0.4; do setup "$server"; done ;;
    any-server) (setup redis-8.8) || has redis-server || system_install redis-server redis ;;
    faketime)
        exists '/usr/lib/*/faketime/libfaketime.so.1' '/usr/lib*/faketime/libfaketime.so.1' ||
            system_install libfaketime libfaketime
        ;;
    *)
        [[ -x scripts/setup-$1.sh ]] || die "unknown thing '$1'. The top of $0 lists them."
        "scripts/setup-$1.sh"
        ;;
    esac
}

(($#)) || die "usage: $0 THING... The top of that file lists them."
for thing; do setup "$thing"; done
