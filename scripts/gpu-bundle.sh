#!/usr/bin/env bash
# Gathers what test-gpu.sh runs into one folder, which can be carried to a machine with no network.
# Usage: gpu-bundle.sh MESON_BUILD SITE_PACKAGES BUNDLE
source "$(dirname "$0")/common.sh"

# Leaves room for the source tree within 64 MiB.
most_mib=56

(($# == 3)) || die "usage: gpu-bundle.sh MESON_BUILD SITE_PACKAGES BUNDLE"
built=$1 packages=$2 bundle=${3%/}
[[ ! -e $bundle || -f $bundle/sources.sha256 ]] || die "$bundle exists, and is not a bundle"
mkdir -p "$(dirname "$bundle")"
work=$(mktemp -d "$bundle.XXXXXX")
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
mkdir -p "$work"/{bin,lib,standin,python/libucx/lib/ucx}

cp "$built"/{cli/kvferry,benchmarks/gpu_transfer,tests/c/test_conformance,tests/gpu/test_gpu} \
    "$work/bin"
cp "$built"/src/{libkvferry.so.0,libkvferry_ucx.so,libkvferry_plugin_ucx.so} "$work/lib"
cp "$(ldd "$work/bin/test_conformance" | awk '/libcmocka/ { print $3 }')" "$work/lib"
cp "$built/tests/standin/libcuda.so.1" "$work/standin"

# The extension uses the stable ABI, so it suits the other machine's Python too.
cp -r "$packages"/kvferry{,-*.dist-info} "$work/python"
ucx=$work/python/libucx
cp "$packages"/libucx/*.py "$ucx"
cp "$packages"/libucx/lib/libuc[mpst].so.0 "$ucx/lib"
cp "$packages"/libucx/lib/ucx/libuc[mt]_*.so.0 "$ucx/lib/ucx"
cp -rL "$packages"/libucx_*.libs "$work/python"
find "$work" -name __pycache__ -prune -exec rm -r {} +

"$root/scripts/gpu-sources.sh" >"$work/sources.sha256"
mib=$(du -sm --apparent-size "$work" | cut -f1)
((mib <= most_mib)) || die "the bundle takes $mib MiB, which is over $most_mib"
rm -rf "$bundle"
mv "$work" "$bundle"
echo "$bundle: $mib MiB"
