#!/usr/bin/env bash
# Provides DIRECTORY/etcd for the tests: the one on PATH, else the distribution's. That package is
# unpacked rather than installed, because installing it starts a service.
# Usage: etcd.sh DIRECTORY
source "$(dirname "$0")/../../scripts/common.sh"

target=${1:?usage: etcd.sh DIRECTORY}
mkdir -p "$target"
target=$(realpath "$target")
rm -f "$target/etcd"

if have etcd; then
    ln -s "$(realpath "$(command -v etcd)")" "$target/etcd"
    exit
fi
have apt-get || die "the tests need etcd 3.4 or newer on PATH"

work=$(mktemp -d "$target/unpack.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"

echo "Fetching etcd-server for the tests" >&2
# Package lists are absent on a fresh machine.
if ! apt-get download -qq etcd-server 2>/dev/null; then
    as_root apt-get update -qq >&2
    apt-get download -qq etcd-server
fi
dpkg-deb --extract etcd-server_*.deb .
mv usr/bin/etcd "$target/etcd"
