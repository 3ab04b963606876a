"""The sockets that peers cost when they are idle or gone, and when descriptors are short."""

import subprocess
import time

import pytest
from members import Member
from network_hosts import ENVIRONMENT, TIMEOUT_S

FOUR_WORKERS = {"KVFERRY_SAME_HOST": "0", "KVFERRY_CPUS": "16", "POOL_MIB": "16"}


def sockets(host, state):
    command = host.inside("ss", "-Htn", "state", state)
    return len(subprocess.check_output(command, env=ENVIRONMENT).splitlines())


def move(initiator, target, operation, seed):
    """Returns the route's reason."""
    source, destination = (target, initiator) if operation == "read" else (initiator, target)
    checksum = source("fill", seed)
    initiator("post", operation, "moved")
    outcome = initiator("finish")
    assert "error" not in outcome, outcome
    assert initiator("flush", None)
    assert (destination("checksum"), target("receive")) == (checksum, ["moved"])
    return outcome["reason"]


@pytest.fixture
def pair(target):
    near, far = (Member(target, name, "TCP", **FOUR_WORKERS) for name in ("near", "far"))
    near("meet", *far.rendezvous)
    far("meet", *near.rendezvous)
    return near, far


def test_an_idle_peer_keeps_one_socket_each_way_and_a_removed_one_none(target, pair):
    near, far = pair
    before = near("descriptors")
    assert move(near, far, "read", 1).endswith("on 4 workers")
    move(far, near, "write", 2)
    assert near("descriptors") - before > 8
    deadline = time.monotonic() + TIMEOUT_S
    while near("descriptors") - before > 2 or sockets(target, "connected") > 4:
        assert time.monotonic() < deadline
        time.sleep(0.1)

    assert move(near, far, "write", 3).endswith("on 4 workers")
    near("forget")
    far("forget")
    while sockets(target, "established"):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert sockets(target, "time-wait") == 0


@pytest.mark.parametrize("short_side", [0, 1], ids=["initiator", "target"])
def test_stripes_and_bulk_streams_give_way_when_descriptors_are_short(pair, short_side):
    near, far = pair
    pair[short_side]("limit_descriptors", pair[short_side]("descriptors") + 2)
    for seed, operation in enumerate(["read", "write"]):
        reason = move(near, far, operation, seed)
        assert "on 1 of 4 workers" in reason
        assert "ulimit -n" in reason
