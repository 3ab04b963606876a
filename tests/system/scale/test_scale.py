"""The largest sizes work, and cost memory in proportion. `make bench-scale` does the same for time.

A workload raises an error at any wrong byte or route.
"""

import contextlib
import socket

import crowd
import huge_block
import pytest

from benchmarks.scale.growth import WORKLOADS, peers
from benchmarks.scale.hosts import NETWORK_ROUTES, in_new_process

KIB, MIB = 1 << 10, 1 << 20
# Small heaps start in pages that are already resident, and arrays grow by doubling.
SLACK_BYTES = 4 * MIB
SO_RCVBUFFORCE = 33
FILES_FOR_A_PEER = {"host": 2, "tcp": 10, "ucx": 4, "spray": 0}


def sockets_may_hold(nbytes):
    with socket.socket(type=socket.SOCK_DGRAM) as one:
        for option in (socket.SO_RCVBUF, SO_RCVBUFFORCE):
            with contextlib.suppress(PermissionError):
                one.setsockopt(socket.SOL_SOCKET, option, nbytes)
        return one.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) >= nbytes


@pytest.mark.parametrize("route", WORKLOADS["peers"][2])
def test_an_idle_peer_costs_little_among_256(route):
    # All at once is hard on SPRAY's one socket. Elsewhere they would only compete for the cores.
    at_once = None if route == "spray" and sockets_may_hold(4 * MIB) else 8
    cost = in_new_process(peers, route, 256, at_once)
    assert cost.dropped < 256 * 32
    assert cost.files <= 256 * FILES_FOR_A_PEER[route] + 8
    if route in NETWORK_ROUTES:
        assert cost.nbytes / 256 < 256 * KIB


def test_256_peers_on_one_host_fit_1024_descriptors_with_16_cpus():
    assert in_new_process(crowd.exchange_with_all, 256, 16, 1024) == 256


@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("registrations", "ucx"),
        *[("requests", route) for route in WORKLOADS["requests"][2]],
        ("descriptors", "tcp"),
    ],
)
def test_ten_times_the_size_takes_at_most_ten_times_the_memory(name, route):
    workload, largest, _ = WORKLOADS[name]
    usual, large = (in_new_process(workload, route, size) for size in (largest // 10, largest))
    assert large.nbytes <= 11 * usual.nbytes + SLACK_BYTES
    assert large.files <= usual.files + 16


@pytest.mark.parametrize(
    ("route", "operation"),
    [("host", "read"), ("tcp", "write"), ("ucx", "read"), ("spray", "write"), ("posix", "read")],
)
def test_one_descriptor_may_exceed_4_gib(route, operation):
    nbytes, descriptors = in_new_process(huge_block.move, route, operation)
    assert (nbytes, descriptors) == ((4 << 30) + 2 * MIB, 1)
