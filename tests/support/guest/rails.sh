#!/usr/bin/env bash
# In the Soft-RoCE guest: adds the NICs rxe1 to rxe4, on links v1 to v4, and runs a command.
# Whatever passes between two of them goes through the namespace "router", whose link to vN is rN.
set -euo pipefail

mkdir -p /run/netns
ip netns add router
ip netns exec router sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
echo 0 >/proc/sys/net/ipv4/conf/all/rp_filter
for n in 1 2 3 4; do
    ip -batch - <<END
link add v$n mtu 9000 type veth peer name r$n mtu 9000 netns router
address add 10.9.$n.1/24 dev v$n
link set v$n up
route add default via 10.9.$n.2 dev v$n table 10$n
rule add pref 10 iif lo from 10.9.$n.1 to 10.9.$(((n + 1) % 4 + 1)).1 lookup 10$n
END
    ip -netns router -batch - <<END
address add 10.9.$n.2/24 dev r$n
link set r$n up
END
    echo 1 >"/proc/sys/net/ipv4/conf/v$n/accept_local"
    echo 0 >"/proc/sys/net/ipv4/conf/v$n/rp_filter"
    rdma link add "rxe$n" type rxe netdev "v$n"
done
# Only now may a local address be reached the long way round.
ip rule add pref 20 lookup local
ip rule del pref 0
exec "$@"
