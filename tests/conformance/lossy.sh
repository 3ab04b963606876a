#!/usr/bin/env bash
# Runs a command in a network namespace whose loopback has that MTU and loses one UDP packet in 50.
# Usage: lossy.sh MTU COMMAND [ARGUMENT...]
set -euo pipefail
PATH+=:/usr/sbin:/sbin

if [[ ${1:-} != --inside ]]; then
    unshare=(unshare --net)
    ((EUID == 0)) || unshare+=(--user --map-root-user)
    "${unshare[@]}" true || exit 77 # Meson's code for a skipped test
    exec "${unshare[@]}" "$0" --inside "$@"
fi

ip link set lo mtu "$2" up
nft 'add table inet loss
    add chain inet loss in { type filter hook input priority 0; }
    add rule inet loss in meta l4proto udp numgen random mod 50 0 counter drop'
"${@:3}"
lost=$(nft list table inet loss | sed -n 's/.*packets \([0-9]*\).*/\1/p')
echo "the loopback lost $lost packets"
((lost > 0))
