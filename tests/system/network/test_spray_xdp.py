"""SPRAY's AF_XDP wire between hosts. veth has copy mode only."""

import json
import re
import sys
import time
from pathlib import Path

import pytest
from members import Member
from network_hosts import AGENT, ENVIRONMENT, TIMEOUT_S, why_no_xdp

pytestmark = pytest.mark.skipif(bool(why_no_xdp()), reason=why_no_xdp())

PORT = 20000
POOL_MIB = 16
FEW = 400  # control packets; the pool takes at least 1800 packets
DATA = b"some id!" + bytes(4) + b"\xb7\x01" + bytes(50)
BY_XDP = "SPRAY over AF_XDP in copy mode to "
XDP = {"SPRAY": {"wire": "xdp", "interfaces": "eth0"}}
COMMAND = Path(sys.executable).with_name("kvferry")
METRICS = {
    "NIXL_TELEMETRY_ENABLE": "y",
    "NIXL_TELEMETRY_EXPORTER": "prometheus",
    "NIXL_TELEMETRY_PROMETHEUS_LOCAL": "y",
    "NIXL_TELEMETRY_PROMETHEUS_PORT": "9090",
}


def lay_cable(near, far, subnet="10.0.1.{}/24", mtu=1500, queues=1, name="eth0"):
    end = f"name {name} mtu {mtu} numtxqueues {queues} numrxqueues {queues}"
    near.ip(f"link add {end} type veth peer {end} netns {far.pid}")
    for number, host in enumerate((near, far), 1):
        host.ip(f"address add {subnet.format(number)} dev {name}" + " nodad" * (":" in subnet))
        host.ip(f"link set {name} up")
    for host in near, far:
        host.await_carrier(name)


def member(host, name, wire="xdp", port=PORT, **variables):
    settings = {
        "KVFERRY_SAME_HOST": "0",
        "KVFERRY_SPRAY_WIRE": wire,
        "KVFERRY_SPRAY_INTERFACES": "eth0",
        "KVFERRY_SPRAY_NUM_WORKERS": "1",
        "KVFERRY_PORT_RANGE": f"{port}-{port + 1}",
        "POOL_MIB": str(POOL_MIB),
    }
    return Member(host, name, "SPRAY", **settings | variables)


def exchange(initiator, target, length=POOL_MIB << 20):
    """Writes, reads, and returns the route's reason."""
    initiator("meet", *target.rendezvous)
    for operation, source, sink in ("write", initiator, target), ("read", target, initiator):
        expected = source("fill", len(operation))
        initiator("post", operation, "done", length)
        outcome = initiator("finish")
        assert "error" not in outcome
        assert length < POOL_MIB << 20 or sink("checksum") == expected
    return outcome["reason"]


def datagrams(host):
    """How many the kernel's stack has received and sent."""
    v4 = re.search(r"Udp: (\d+) \d+ \d+ (\d+)", Path(f"/proc/{host.pid}/net/snmp").read_text())
    v6 = re.findall(r"Udp6\w+Datagrams\s+(\d+)", Path(f"/proc/{host.pid}/net/snmp6").read_text())
    return sum(map(int, [*v4.groups(), *v6]))


def program_on(host, interface="eth0"):
    (link,) = json.loads(host.ip(f"-json link show {interface}"))
    return link.get("xdp", {}).get("prog", {}).get("id")


def dropped(host):
    """SPRAY's counts, by reason."""
    fetch = "import urllib.request as u; print(u.urlopen('http://127.0.0.1:9090/metrics').read())"
    text = host.attempt(sys.executable, "-c", fetch, no_proxy="*").stdout
    found = re.findall(r'spray_dropped_packets_total{[^}]*reason="(\w+)"[^}]*} (\d+)', text)
    return {reason: int(count) for reason, count in found if int(count)}


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def kill(agent):
    agent.process.kill()
    agent.process.wait()


@pytest.mark.parametrize(
    ("wires", "subnet", "mtu"),
    [
        (("xdp", "xdp"), "10.0.1.{}/24", 1500),
        (("xdp", "udp"), "10.0.1.{}/24", 9000),
        (("auto", "xdp"), "fd00:1::{}/64", 9000),
    ],
)
def test_the_bytes_pass_the_kernel_by_on_each_side_that_names_the_wire(
    initiator, target, wires, subnet, mtu
):
    lay_cable(initiator, target, subnet, mtu)
    hosts = initiator, target
    reason = exchange(*map(member, hosts, ("near", "far"), wires))
    assert (BY_XDP if wires[0] == "xdp" else "SPRAY over UDP to ") in reason
    for host, wire in zip(hosts, wires, strict=True):
        assert (datagrams(host) < FEW) == bool(program_on(host)) == (wire == "xdp")


def test_agents_share_the_program_until_the_last_is_killed(initiator, target, capfd):
    lay_cable(initiator, target, queues=3)
    first = member(initiator, "first", port=PORT + 3)
    program = program_on(initiator)
    two_workers = member(initiator, "second", port=PORT + 7, KVFERRY_SPRAY_NUM_WORKERS="2")
    assert "UDP sockets" not in capfd.readouterr().err
    late = member(initiator, "late", port=PORT + 10)
    assert "other workers have all its queues (3)" in capfd.readouterr().err
    far = member(target, "far")
    assert "for lack of an AF_XDP queue" in exchange(late, far)
    assert BY_XDP in exchange(two_workers, far)

    # veth keeps a packet's queue, and these three ports choose the same one.
    kill(first)
    heir = member(initiator, "heir")
    before = datagrams(initiator)
    assert BY_XDP in exchange(heir, far)
    assert datagrams(initiator) - before < FEW
    assert program_on(initiator) == program

    kill(heir)
    kill(two_workers)
    eventually(lambda: not program_on(initiator))
    assert exchange(late, far)


def test_a_child_holds_neither_the_program_nor_the_queue(initiator, target):
    lay_cable(initiator, target)
    parent = member(initiator, "parent")
    parent("leave_children")
    far = member(target, "far")
    assert BY_XDP in exchange(parent, far)
    kill(parent)
    eventually(lambda: not program_on(initiator))
    assert BY_XDP in exchange(member(initiator, "heir"), far)


def test_the_program_takes_no_other_socket_s_packets(network, initiator, target):
    lay_cable(initiator, target, queues=2)
    target.ip("address add 10.0.1.3/24 dev eth0")
    ours = {"KVFERRY_SPRAY_INTERFACES": "10.0.1.2"}
    killed = member(target, "killed", port=PORT + 2, **ours)
    member(target, "keeper", port=PORT + 5, **ours)
    kill(killed)
    member(target, "heir", **ours)

    others = [("10.0.1.3", PORT), ("10.0.1.2", PORT + 9), ("10.0.1.2", PORT + 2)]
    opening = "from socket import *\nsockets = [socket(type=SOCK_DGRAM) for _ in range(32)]\n"
    listening = f"""{opening}
for one, address in zip(sockets, {others}): one.bind(address), one.settimeout({TIMEOUT_S})
print(flush=True)
print([len([one.recv(99) for _ in sockets]) for one in sockets[:3]])"""
    listener, _ = network.start(target.inside(sys.executable, "-c", listening), env=ENVIRONMENT)
    sending = f"{opening}[one.sendto({DATA}, to) for one in sockets for to in {others}]"
    initiator.run(sys.executable, "-c", sending)
    assert listener.stdout.readline() == "[32, 32, 32]\n"


@pytest.mark.parametrize("subnet", ["10.0.1.{}/24", "fd00:1::{}/64"])
def test_a_stranger_s_frames_are_dropped(initiator, target, subnet):
    lay_cable(initiator, target, subnet, mtu=9000)
    far = member(target, "far", **METRICS)
    stranger, address = Path(__file__).with_name("stranger.py"), subnet.format(2).split("/")[0]
    initiator.run(sys.executable, stranger, "eth0", address, str(PORT))
    assert BY_XDP in exchange(member(initiator, "near"), far)
    eventually(lambda: {"stray", "damaged"} <= set(dropped(target)))


def test_generic_xdp_splits_the_batches_of_a_udp_sender(initiator, target):
    lay_cable(initiator, target, name="lower")
    target.ip("address flush dev lower")
    target.ip("link add link lower name eth0 up type macvlan")
    target.ip("link set lower arp off")  # or it would answer for eth0's address too
    target.ip("address add 10.0.1.2/24 dev eth0")
    target.await_carrier("eth0")
    far = member(target, "far", **METRICS)
    assert "xdpgeneric" in target.ip("link show eth0")
    near = member(initiator, "near", "udp", KVFERRY_SPRAY_INTERFACES="lower")
    exchange(near, far)
    # One batch of three packets, each with a wrong checksum. 103 is UDP_SEGMENT.
    sending = f"""from socket import *
sender = socket(type=SOCK_DGRAM)
sender.setsockopt(SOL_UDP, 103, {len(DATA)})
sender.sendto({3 * DATA}, ("10.0.1.2", {PORT}))"""
    initiator.run(sys.executable, "-c", sending)
    eventually(lambda: "damaged" in dropped(target))
    assert dropped(target)["damaged"] == 3


def test_it_follows_a_next_hop_that_changes_its_address(initiator, target):
    lay_cable(initiator, target)
    near, far = member(initiator, "near"), member(target, "far", "udp")
    assert BY_XDP in exchange(near, far, 3000)
    target.ip("link set eth0 address 02:00:00:00:00:07")
    initiator.ip("neighbour flush dev eth0")
    assert near("write", 7) is None
    assert far("values") == [7]


def test_only_chosen_interfaces_and_drivers_with_xdp_get_the_program(initiator, target):
    assert "no interface's driver takes" in target.refusal({"SPRAY": {"wire": "xdp"}})
    lay_cable(initiator, target)
    lay_cable(initiator, target, "10.0.2.{}/24", name="eth1")
    initiator.serve({"SPRAY": {"wire": "xdp"}})
    target.serve({"SPRAY": {"wire": "xdp"}, "TCP": {"interfaces": "eth1"}})
    for host, expected in (initiator, ["eth0", "eth1"]), (target, ["eth1"]):
        assert [name for name in ("lo", "eth0", "eth1") if program_on(host, name)] == expected


def test_each_refusal_names_its_cause(initiator, target):
    def refusal(*wrapper, backends=XDP):
        result = target.attempt(*wrapper, sys.executable, AGENT, json.dumps(backends))
        assert result.returncode == 1, wrapper
        return result.stderr.splitlines()[-1]

    def without(*capabilities):
        return "setpriv", "--bounding-set=" + ",".join(f"-{name}" for name in capabilities)

    lay_cable(initiator, target)
    assert "needs CAP_NET_RAW" in refusal(*without("net_raw"))
    assert "needs CAP_BPF" in refusal(*without("bpf", "sys_admin"))
    assert "ulimit -l" in refusal("prlimit", "--memlock=65536", *without("ipc_lock"))
    assert not program_on(target)

    least = "setpriv", "--bounding-set=-all,+net_raw,+net_admin,+bpf,+ipc_lock"
    command = target.inside(*least, sys.executable, AGENT, json.dumps(XDP))
    with target.network.scope():
        target.network.start(command, env=ENVIRONMENT)
        assert "needs CAP_SYS_ADMIN" in refusal(*least)

    target.ip("tuntap add tun0 mode tun")
    target.ip("address add 10.0.2.2/24 dev tun0")
    target.ip("link set tun0 up")
    tunnel = {"SPRAY": {"wire": "xdp", "interfaces": "tun0"}}
    assert "on tun0: it is no Ethernet interface" in refusal(backends=tunnel)


def test_another_program_is_left_in_place(initiator, target):
    lay_cable(initiator, target)
    found = next(Path("/usr").glob("lib*/*/bpf/xdp-dispatcher.o"), None)
    if not found:
        pytest.skip("libxdp's dispatcher is not installed")
    target.ip(f"link set eth0 xdp object {found} program xdp_pass")
    program = program_on(target)
    assert "has the XDP program 'xdp_pass' already" in target.refusal(XDP)
    assert program_on(target) == program


def test_the_command_tells_whether_the_wire_is_available(target, tmp_path):
    (tmp_path / "libxdp.so.1").touch()
    broken = {"LD_LIBRARY_PATH": str(tmp_path)}
    assert re.search(
        "libxdp.so.1.*install libxdp1", target.refusal({"SPRAY": {"wire": "xdp"}}, **broken)
    )
    for arguments in ["info"], ["doctor", "--only=network"]:
        assert "AF_XDP is available" in target.attempt(COMMAND, *arguments).stdout
        text = target.attempt(COMMAND, *arguments, **broken).stdout
        assert re.search("AF_XDP is unavailable.*install libxdp1", text)
    named = target.attempt(COMMAND, "doctor", "--only=network", KVFERRY_SPRAY_WIRE="xdp", **broken)
    assert re.search("FAIL +AF_XDP is unavailable", named.stdout)
