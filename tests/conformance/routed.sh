#!/usr/bin/env bash
# Runs a command on one host, and its targets on another. The router between them loses one UDP
# packet in 50. Each host is a network namespace whose eth0 has that MTU.
# Usage: routed.sh MTU COMMAND [ARGUMENT...]
set -euo pipefail
PATH+=:/usr/sbin:/sbin

if [[ ${1:-} != --inside ]]; then
    # XDP is not allowed in a user namespace. 77 is Meson's code for a skipped test.
    grep -q ' 4294967295$' /proc/self/uid_map && unshare --net --mount true || exit 77
    exec unshare --net --mount "$0" --inside "$@"
fi

mount -t tmpfs run /run
sysctl() { echo "$2" >"/proc/sys/net/$1"; }
sysctl ipv4/ip_forward 1
sysctl ipv6/conf/all/forwarding 1
sysctl ipv6/conf/default/accept_dad 0
for n in 1 2; do
    ip netns add host$n
    ip link add to$n mtu "$2" up type veth peer name eth0 mtu "$2" netns host$n
    ip address add 10.0.$n.1/24 dev to$n
    ip address add fd00:$n::1/64 dev to$n
    ip netns exec host$n sh -c 'echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad'
    ip -n host$n -batch - <<END
link set lo up
link set eth0 up
address add 10.0.$n.2/24 dev eth0
address add fd00:$n::2/64 dev eth0
route add default via 10.0.$n.1
route add ::/0 via fd00:$n::1
END
done
nft 'add table inet loss
    add chain inet loss through { type filter hook forward priority 0; }
    add rule inet loss through meta l4proto udp numgen random mod 50 0 counter drop'

TARGET_NETNS=/run/netns/host2 ip netns exec host1 "${@:3}"
lost=$(nft list table inet loss | sed -n 's/.*packets \([0-9]*\).*/\1/p')
echo "the router lost $lost packets"
((lost > 0))
