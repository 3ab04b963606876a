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

apt_install() {
    have apt-get || die "install your system's equivalents of these Debian packages: $*"
    echo "Installing $*" >&2
    as_root apt-get update -qq >&2 || die "apt-get update failed; these packages are missing: $*"
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends "$@" >&2
}
