#!/usr/bin/env bash
# Takes the guest's kernel and modules out of the distribution's packages, without installing them.
# Usage: kernel.sh DIRECTORY, which gets vmlinuz and modules/, named in the order to load them.
source "$(dirname "$0")/../../../scripts/common.sh"

target=${1:?usage: kernel.sh DIRECTORY}
have apt-get || die "the guest's kernel comes from apt-get, so this needs Debian or Ubuntu"

case $(source /etc/os-release && echo "$ID ${ID_LIKE:-}") in
*ubuntu*) metapackage=linux-image-generic ;;
*) metapackage=linux-image-amd64 ;;
esac

download() {
    local packages
    packages=$(apt-cache depends --recurse --important "$metapackage" |
        grep -E '^linux-(image|binary|modules|modules-extra)-[0-9]') || return
    apt-get download -qq $packages
}

decompress() {
    case $1 in
    *.xz) busybox xzcat "$1" ;;
    *.zst)
        have zstd || apt_install zstd </dev/null
        zstd -dc "$1"
        ;;
    *) cat "$1" ;;
    esac
}

mkdir -p "$(dirname "$target")"
target=$(realpath "$target")
work=$(mktemp -d "$target.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"

echo "Fetching $metapackage for the guest" >&2
# Package lists are absent on a fresh machine, and stale ones name kernels that were withdrawn.
if ! download 2>/dev/null; then
    as_root apt-get update -qq >&2
    download || die "apt-get cannot download the kernel that $metapackage depends on"
fi
for package in *.deb; do
    dpkg-deb --extract "$package" tree
done
[[ -d tree/lib ]] || ln -s usr/lib tree/lib
version=$(ls tree/lib/modules)
depmod --basedir tree "$version"

wanted=(virtio_pci 9pnet_virtio 9p rdma_rxe rdma_ucm dummy veth sch_netem)
# Older kernels load this for rdma_rxe on demand, so it is not among its dependencies.
if grep -q /crc32_generic.ko "tree/lib/modules/$version/modules.dep"; then
    wanted=(crc32_generic "${wanted[@]}")
fi
modprobe --dirname "$work/tree" --set-version "$version" --config /dev/null \
    --show-depends --all "${wanted[@]}" | sed -n 's/^insmod //p' | awk '!seen[$0]++' >order

mkdir -p kernel/modules
cp "tree/boot/vmlinuz-$version" kernel/vmlinuz
position=100
while read -r module; do
    name=${module##*/}
    decompress "$module" >"kernel/modules/$((position++))-${name%.ko*}.ko"
done <order

rm -rf "$target"
mv kernel "$target"
