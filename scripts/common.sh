# Sourced by the other scripts.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Debian keeps ip, depmod and modprobe off an ordinary user's PATH.
PATH=$PATH:/usr/sbin:/sbin

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

have() {
    command -v "$1" >/dev/null
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        have sudo || die "there is no sudo here; run this as root, then try again: $*"
        sudo "$@"
    fi
}

# Waits until no other script of ours uses a package manager, and holds them off until this
# process ends.
take_turn_to_install() {
    mkdir -p "$root/build"
    exec 7>"$root/build/install.lock"
    flock 7
}

apt_install() (
    have apt-get || die "install your system's equivalents of these Debian packages: $*"
    take_turn_to_install
    echo "Installing $*" >&2
    as_root apt-get update -qq >&2 || die "apt-get update failed; these packages are missing: $*"
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends -o DPkg::Lock::Timeout=300 "$@" >&2
)
