#!/usr/bin/env bash
# Runs inside the Soft-RoCE guest, for test_release_over_verbs.py, and prints named sections.
# Usage: in_guest.sh VIRTUAL_ENVIRONMENT UCX_WITHOUT_VERBS BENCH_ARGUMENT...
set -euo pipefail
here=$(dirname "$0")
bin=$1/bin

# Leave the wheel no other UCX with verbs, and no other rdma-core. The mounts end with the guest.
for folder in "$here"/../../../build/{ucx,wheel/libraries} /etc/libibverbs.d; do
    [[ ! -d $folder ]] || mount -t tmpfs hidden "$folder"
done
for library in $(/sbin/ldconfig -p | awk '/lib(ibverbs|rdmacm|mlx5|uc[mpst])\.so/ { print $NF }'); do
    mount --bind /dev/null "$library"
done

echo "== info"
"$bin/kvferry" info
echo "== bench"
"$bin/kvferry" "${@:3}"
echo "== transfer"
"$bin/python" "$here/report_transfer.py"
echo "== without verbs"
KVFERRY_UCX=$2 "$bin/kvferry" info
