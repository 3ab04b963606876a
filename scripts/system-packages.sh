#!/usr/bin/env bash
# Installs the system packages that a job needs, if any are missing.
# Usage: system-packages.sh build|test|fuzz|namespaces|fabric|mooncake|guest...
source "$(dirname "$0")/common.sh"

missing=()

# Probing for the thing itself accepts it from any source, on any distribution.
need() {
    local package=$1
    shift
    "$@" >/dev/null 2>&1 || missing+=("$package")
}

has_header() {
    cc -E -include "$1" -x c /dev/null
}

has_libfuzzer() {
    echo 'int LLVMFuzzerTestOneInput(void) { return 0; }' |
        clang -fsanitize=fuzzer,address -x c -o /dev/null -
}

has_static_busybox() {
    have busybox && ! ldd "$(command -v busybox)"
}

for job in "$@"; do
    case $job in
    build)
        need gcc have cc
        need libc6-dev has_header stdio.h
        need pkg-config have pkg-config
        need libcurl4-openssl-dev pkg-config --exists libcurl
        need libjansson-dev pkg-config --exists jansson
        need libibverbs-dev pkg-config --exists libibverbs
        need libxxhash-dev pkg-config --exists libxxhash
        need liburing-dev pkg-config --exists liburing
        need libfabric-dev pkg-config --exists libfabric
        need libxdp-dev has_header xdp/xsk.h
        need libbpf-dev has_header bpf/bpf.h
        ;;
    test)
        need gcc have gcc
        need ccache have ccache
        need git have git
        need openssl have openssl
        need libcmocka-dev pkg-config --exists cmocka
        ;;
    fuzz)
        need clang have clang
        need libclang-rt-dev has_libfuzzer
        ;;
    namespaces)
        need iproute2 have ip
        need util-linux have unshare
        need mount have mount
        need netbase getent protocols udp
        need nftables have nft
        ;;
    mooncake)
        need libnuma1 grep -q libnuma.so.1 /etc/ld.so.cache
        ;;
    fabric)
        need iproute2 have tc
        need nftables have nft
        ;;
    guest)
        need qemu-system-x86 have qemu-system-x86_64
        need busybox-static has_static_busybox
        need kmod have depmod
        need cpio have cpio
        need ibverbs-providers test -f /etc/libibverbs.d/rxe.driver
        need iproute2 have rdma
        ;;
    *) die "unknown job '$job'; the jobs are build, test, fuzz, namespaces, fabric and guest" ;;
    esac
done

((${#missing[@]} == 0)) || apt_install "${missing[@]}"
