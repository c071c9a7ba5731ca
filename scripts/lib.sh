# Helpers for the other scripts, which source this from the repository's root.

say() { echo "fencepost: $*" >&2; }

die() {
    say "$@"
    exit 1
}

has() { command -v "$1" >/dev/null; }

# exists GLOB...: whether any of the quoted patterns matches a file.
exists() {
    local pattern
    for pattern; do compgen -G "$pattern" >/dev/null && return; done
    return 1
}

# system_install DEBIAN_PACKAGE FEDORA_PACKAGE
system_install() {
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    if has apt-get; then
        say "installing $1 with apt-get"
        # One unreachable source fails the update, though the others may have the package.
        "${as_root[@]}" apt-get update -qq || true
        "${as_root[@]}" apt-get install -qq --no-install-recommends "$1" >/dev/null && return
    elif has dnf; then
        say "installing $2 with dnf"
        "${as_root[@]}" dnf install -qy "$2" && return
    fi
    die "a system package is missing: $1 on Debian and Ubuntu, $2 on Fedora. Install it and try again."
}

# conda_install NAME PACKAGE...: makes the environment .tools/NAME. Fails without a conda client.
conda_install() {
    local prefix=$PWD/.tools/$1 client
    shift
    for client in micromamba mamba conda; do
        has "$client" || continue
        say "installing $* with $client"
        "$client" create -qy -p "$prefix" --override-channels -c conda-forge "$@" >/dev/null
        return
    done
    return 1
}
