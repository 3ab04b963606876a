"""Which interfaces have open ports and carry data, whichever setting chose them."""

import ctypes
import json
import os
import subprocess

import pytest
from network_agent import POOL_BYTES
from network_hosts import ENVIRONMENT

import kvferry

APART = {"KVFERRY_SAME_HOST": "0"}
DEFAULT = None
needs_ucx = pytest.mark.skipif(
    "UCX" not in [one.name for one in kvferry.backends() if one.unavailable is None],
    reason="this build has no UCX",
)


class TwoCables:
    """Both in one subnet, which the routing tables send through the first."""

    def __init__(self, network, initiator, target, template):
        self.hosts = initiator, target
        self.first, self.second = (
            network.connect(initiator, template.format(n), target, template.format(n + 1))
            for n in (1, 3)
        )
        self.second_of_target = template.format(4).split("/")[0]

    def sent_through_first(self):
        return sum(self.hosts[i].sent(self.first[i])["bytes"] for i in (0, 1))

    def expect_second_alone(self, near, far):
        """Each side is a pair of backends and variables, in which @ is its second interface."""
        initiator, target = self.hosts
        near, far = (
            json.loads(json.dumps(side).replace("@", name))
            for side, name in zip((near, far), self.second, strict=True)
        )
        before = self.sent_through_first()
        with target.network.scope():
            rendezvous = target.serve(far[0], **far[1], **APART)
            listening = target.listening()
            outcome = initiator.move(rendezvous, near[0], **near[1], **APART)
        assert "error" not in outcome, (near, far, outcome)
        assert self.sent_through_first() - before < POOL_BYTES / 20, (near, far)
        return {address for address, _ in listening}


def test_every_setting_confines_every_backend(network, initiator, target):
    cables = TwoCables(network, initiator, target, "10.0.1.{}/24")
    for side in [
        (DEFAULT, {"KVFERRY_TCP_INTERFACES": "@"}),
        (DEFAULT, {"KVFERRY_TCP_INTERFACES": "@", "UCX_NET_DEVICES": "all"}),
        (DEFAULT, {"KVFERRY_SPRAY_INTERFACES": "@"}),
        (DEFAULT, {"UCX_NET_DEVICES": "^lo,near1,far1"}),
        (["SPRAY", "TCP"], {"UCX_NET_DEVICES": "@"}),
        (["TCP", "SPRAY"], {"UCCL_SOCKET_IFNAME": "@"}),
        ({"UCX": {"device_list": "@"}, "TCP": {}, "SPRAY": {}}, {}),
        ({"SPRAY": {}, "TCP": {"interfaces": "@"}}, {}),
        ({"UCX": {}, "SPRAY": {"interfaces": "@"}}, {}),
    ]:
        assert cables.expect_second_alone(side, side) == {f"{cables.second_of_target}%far2"}, side


@pytest.mark.parametrize("template", ["10.0.1.{}/24", "fd00:1::{}/64"], ids=["IPv4", "IPv6"])
@pytest.mark.parametrize("backend", ["TCP", "SPRAY"])
def test_one_sides_choice_holds_in_both_directions(network, initiator, target, backend, template):
    cables = TwoCables(network, initiator, target, template)
    named, free = ({backend: {"interfaces": "@"}}, {}), ([backend], {})
    cables.expect_second_alone(named, free)
    cables.expect_second_alone(free, named)


def test_spray_leaves_an_excluded_interface_that_the_routes_prefer(network, initiator, target):
    cables = [network.connect(initiator, None, target) for _ in range(3)]
    for n, names in enumerate(cables):
        for side, host in enumerate((initiator, target)):
            host.ip(f"address add fd00::{n}:{side + 1}/64 dev {names[side]} nodad metric {n + 1}")
    near, far = ({"SPRAY": {"interfaces": f"{cables[1][i]},{cables[2][i]}"}} for i in (0, 1))
    assert "error" not in initiator.move(target.serve(far, **APART), near, **APART)
    assert initiator.sent(cables[0][0])["bytes"] + target.sent(cables[0][1])["bytes"] < 50_000


def test_a_backends_own_setting_wins(network, initiator, target):
    TwoCables(network, initiator, target, "10.0.1.{}/24")
    target.serve({"TCP": {"interfaces": "far1"}, "SPRAY": {}}, KVFERRY_SPRAY_INTERFACES="far2")
    assert sorted(target.listening()) == [("10.0.1.2%far1", "tcp"), ("10.0.1.4%far2", "udp")]


@pytest.mark.parametrize("backend", ["TCP", "SPRAY"])
def test_agents_of_one_host_on_different_interfaces_meet(network, initiator, target, backend):
    for n in 1, 2:
        network.connect(initiator, f"10.0.{n}.1/24", target, f"10.0.{n}.2/24")
    rendezvous = target.serve({backend: {"interfaces": "far1"}}, **APART)
    assert "error" not in target.move(rendezvous, {backend: {"interfaces": "far2"}}, **APART)


def test_an_initiator_never_leaves_by_an_excluded_interface(network, initiator, target):
    network.connect(initiator, "10.0.1.1/24", target, "10.0.1.2/24")
    rendezvous = target.serve(["TCP"], **APART)
    error = initiator.move(rendezvous, ["TCP"], KVFERRY_TCP_INTERFACES="lo", **APART)["error"]
    assert "KVFERRY_TCP_INTERFACES" in error


def test_an_address_on_loopback_is_reached_through_any_interface(network, initiator, target):
    near, _ = network.connect(initiator, "10.0.1.1/24", target, "10.0.1.2/24")
    target.ip("address add 10.9.9.9/32 dev lo")
    initiator.ip(f"route add 10.9.9.9 via 10.0.1.2 dev {near}")
    rendezvous = target.serve({"TCP": {"interfaces": "10.9.9.9"}}, **APART)
    assert "TCP to 10.9.9.9:" in initiator.move(rendezvous, ["TCP"], **APART)["reason"]


def describe_nics(host):
    script = """
        mount -t tmpfs tmpfs /sys/class && mkdir /sys/class/infiniband && cd /sys/class/infiniband
        mkdir -p roce0/ports/1/gid_attrs/ndevs ib0/device/net/far1 bare0/ports/1
        echo far2 >roce0/ports/1/gid_attrs/ndevs/3"""
    subprocess.run(host.inside("sh", "-ec", script), env=ENVIRONMENT, check=True)


def test_an_rdma_nic_stands_for_its_interface(network, initiator, target):
    TwoCables(network, initiator, target, "10.0.1.{}/24")
    describe_nics(target)
    for variables, expected in [
        ({"UCX_NET_DEVICES": "roce0:1"}, "10.0.1.4%far2"),
        ({"UCX_NET_DEVICES": "ib0:1,bare0:1"}, "10.0.1.2%far1"),
        ({"UCX_NET_DEVICES": "roce0:1,far1"}, "10.0.1.2%far1"),
        ({"UCX_NET_DEVICES": "roce0:1", "KVFERRY_SPRAY_INTERFACES": "far1"}, "10.0.1.2%far1"),
    ]:
        with network.scope():
            target.serve(["TCP"], **variables)
            assert target.listening() == [(expected, "tcp")], variables
    assert "UCX_NET_DEVICES is 'bare0:1'" in target.refusal(["TCP"], UCX_NET_DEVICES="bare0:1")


def test_a_nics_table_is_read_once_however_many_addresses_there_are(network, initiator, target):
    TwoCables(network, initiator, target, "10.0.1.{}/24")
    describe_nics(target)
    libc = ctypes.CDLL(None)
    in_open, in_close, event_bytes = 0x20, 0x10, 16  # equal events in a row would be merged
    entry = f"/proc/{target.pid}/root/sys/class/infiniband/roce0/ports/1/gid_attrs/ndevs/3"
    with open(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "rb", buffering=0) as events:
        assert libc.inotify_add_watch(events.fileno(), entry.encode(), in_open | in_close) >= 0
        target.serve(["TCP"], UCX_NET_DEVICES="roce0:1")
        assert len(events.read()) == 2 * event_bytes


@needs_ucx
def test_an_absent_nic_is_a_warning_where_tcp_has_an_interface(network, initiator, target):
    near, far = network.connect(initiator, "10.0.1.1/24", target, "10.0.1.2/24")
    absent = {"UCX_NET_DEVICES": "absent0:1", "UCX_LOG_FILE": "stderr"} | APART
    for near_choice, far_choice in (near, far), ("all", "all"):
        rendezvous = target.serve(DEFAULT, KVFERRY_TCP_INTERFACES=far_choice, **absent)
        outcome = initiator.move(rendezvous, DEFAULT, KVFERRY_TCP_INTERFACES=near_choice, **absent)
        assert "TCP to 10.0.1.2:" in outcome["reason"]
        assert "'absent0:1', which this host lacks" in outcome["log"]


@needs_ucx
def test_a_nic_without_driver_or_address_leaves_the_own_host(network, initiator, target):
    network.connect(initiator, "10.0.1.1/24", target, "10.0.1.2/24")
    describe_nics(target)
    bare = {"UCX_NET_DEVICES": "bare0:1", "UCX_LOG_FILE": "stderr"}
    rendezvous = target.serve(DEFAULT, **bare)
    assert target.listening() == []
    outcome = target.move(rendezvous, DEFAULT, **bare)
    assert outcome["route"] == "shared_memory"
    assert "only peers on this host" in outcome["log"]
    assert "'bare0:1'" in target.refusal(DEFAULT, **bare, **APART)


def test_an_address_on_a_bridge_or_with_a_label_works(network, initiator, target):
    near, far = network.connect(initiator, None, target)
    initiator.ip(f"address add 10.0.1.1/24 dev {near} label {near}:1")
    target.ip("link add bridge0 up type bridge")
    target.ip(f"link set {far} master bridge0")
    target.ip("address add 10.0.1.2/24 dev bridge0")
    for near_variables, far_variables in [
        (APART, APART),
        (APART | {"UCX_NET_DEVICES": near}, APART | {"UCX_NET_DEVICES": "bridge0"}),
    ]:
        outcome = initiator.move(target.serve(DEFAULT, **far_variables), DEFAULT, **near_variables)
        assert "TCP to 10.0.1.2:" in outcome["reason"]
        outcome = target.move(initiator.serve(DEFAULT, **near_variables), DEFAULT, **far_variables)
        assert "TCP to 10.0.1.1:" in outcome["reason"]


def test_an_agent_that_no_peer_could_reach_says_why(network, initiator, target):
    network.connect(initiator, "10.0.1.1/24", target)
    for backends, variables, naming in [
        (DEFAULT, {"UCX_NET_DEVICES": "fra1"}, "'fra1'"),
        (["UCX"], {"UCX_NET_DEVICES": "far1"}, "'far1', which leaves no interface"),
        (["SPRAY"], {"KVFERRY_TCP_INTERFACES": "far1"}, "KVFERRY_TCP_INTERFACES is 'far1'"),
        (["UCX"], {"UCX_TLS": "rc,self"}, "no peer could reach backend UCX"),
    ]:
        assert naming in target.refusal(backends, **variables)
