"""SPRAY's UDP wire between hosts: its counters, sizes of packet, and several links at once."""

import subprocess
import sys
from pathlib import Path

import pytest
from network_hosts import ENVIRONMENT, TIMEOUT_S

from benchmarks.fabric.traffic import Interruption, start_traffic
from benchmarks.runner.suite import MIB, Engine

SENT, RETRANSMITTED = "kvferry_spray_sent_bytes_total", "kvferry_spray_resent_bytes_total"
APART = {"KVFERRY_SAME_HOST": "0"}


class Hosts(dict):
    """Stands where the benchmark has its fabric."""

    def on(self, host, *command):
        return self[host].inside(*command)


def traffic_between(initiator, target, request_bytes, **options):
    hosts = Hosts(near=initiator, far=target)
    engine = Engine(
        "SPRAY", backend="SPRAY", options={"interfaces": "all", "wire": "udp", **options}
    )
    flows = [("near", "far")]
    return start_traffic(hosts, engine, flows, "WRITE", request_bytes)


def settled(traffic, name, least):
    """Paths are counted a moment after their packets."""
    for _ in range(10_000):
        if (value := traffic.counter(name) or 0) >= least:
            break
    return value


@pytest.mark.parametrize(
    ("near", "far"), [("10.0.1.1/24", "10.0.1.2/24"), ("fd00:1::1/64", "fd00:1::2/64")]
)
def test_the_counters_and_the_link_agree_with_the_payload(network, initiator, target, near, far):
    cable, _ = network.connect(initiator, near, target, far)
    with traffic_between(initiator, target, 16 * MIB) as traffic:
        sent_before = settled(traffic, SENT, 4 * MIB) - traffic.counter(RETRANSMITTED)
        link_before = initiator.sent(cable)
        assert traffic.run(16 * MIB, TIMEOUT_S).seconds is not None
        link = initiator.sent(cable)
        sent = settled(traffic, SENT, sent_before + 16 * MIB)
        retransmitted = traffic.counter(RETRANSMITTED)
        assert traffic.counter("kvferry_spray_usable") > 8
    assert 16 * MIB <= sent - retransmitted - sent_before < 17 * MIB
    assert 16 * MIB <= link["bytes"] - link_before["bytes"] - retransmitted < 18 * MIB
    # The link's MTU is 1500, and it counts a segmented send once.
    assert link["packets"] - link_before["packets"] < 16 * MIB / 1500 / 2


@pytest.mark.parametrize("narrowest", [1400, 4000])
def test_it_finds_the_mtu_of_a_link_that_it_cannot_see(network, initiator, target, narrowest):
    near, far = network.connect(initiator, "10.0.1.1/24", target, "10.0.1.2/24")
    initiator.ip(f"link set {near} mtu 9000 gso_max_segs 1")
    # A cable drops what is too long for its far end, and no ICMP says so.
    target.ip(f"link set {far} mtu {narrowest}")
    with traffic_between(initiator, target, 8 * MIB) as traffic:
        assert traffic.run(8 * MIB, TIMEOUT_S).seconds is not None
        before = initiator.sent(near)
        assert traffic.run(8 * MIB, TIMEOUT_S).seconds is not None
        after = initiator.sent(near)
    assert after["dropped"] > 0
    usual = (after["bytes"] - before["bytes"]) / (after["packets"] - before["packets"])
    assert 0.85 * narrowest < usual < 1.05 * narrowest


def test_two_links_are_used_together_and_one_may_fail(network, initiator, target):
    cables = [
        network.connect(initiator, f"10.0.{n}.1/24", target, f"10.0.{n}.2/24")[0] for n in (1, 2)
    ]
    for cable in cables:
        shaping = f"tc qdisc add dev {cable} root tbf rate 50mbit burst 64k limit 1m"
        subprocess.run(initiator.inside(*shaping.split()), env=ENVIRONMENT, check=True)
    with traffic_between(initiator, target, 8 * MIB) as traffic:
        assert all(initiator.sent(cable)["bytes"] > MIB for cable in cables)
        cut = Interruption(0.1, lambda: initiator.ip(f"link set {cables[0]} down"))
        assert traffic.run(8 * MIB, TIMEOUT_S, cut).seconds is not None
        assert settled(traffic, "kvferry_spray_lost_packets_total", 1) > 0


def test_a_peer_that_no_address_reaches_names_the_options(initiator, target):
    target.add_dead_end("10.0.1.2/24")
    error = initiator.move(target.serve(["SPRAY"], **APART), ["SPRAY"], **APART)["error"]
    assert "peer 'target'" in error
    assert "interfaces and ip_version" in error


def test_stray_damaged_and_old_packets_are_dropped_and_counted(target):
    program = Path(__file__).with_name("spray_replay.py")
    output = target.run(sys.executable, program, **APART)
    assert output.split() == ["stray", "damaged", "duplicate", "stale"]
