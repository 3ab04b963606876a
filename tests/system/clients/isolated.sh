#!/usr/bin/env bash
# Runs a command with loopback as its only network and the clients' usage reporting off. Whatever
# it leaves behind, processes and shared memory alike, ends with it.
# Usage: isolated.sh COMMAND...
set -euo pipefail

: "${1:?usage: isolated.sh COMMAND...}"

export DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_OFFLINE=1 LMCACHE_TRACK_USAGE=false
export RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1
export GLOO_SOCKET_IFNAME=lo KVFERRY_TCP_INTERFACES=lo UCX_NET_DEVICES=lo VLLM_HOST_IP=127.0.0.1
export PATH=$PATH:/usr/sbin:/sbin
# Every process imports thousands of modules, which takes minutes if none is kept compiled.
unset PYTHONDONTWRITEBYTECODE

namespaces=(--net --pid --mount-proc --fork --kill-child)
((EUID == 0)) || namespaces+=(--map-root-user)
if ! unshare "${namespaces[@]}" true; then
    echo "isolated.sh: cannot create namespaces; allow user namespaces, or run as root" >&2
    exit 1
fi

# The shell stays as process 1, to collect orphans.
exec unshare "${namespaces[@]}" bash -ec \
    'ip link set lo up; mount -t tmpfs tmpfs /dev/shm; "$@"; exit' isolated "$@"
