"""Which ports an agent opens, what it advertises, and what errors say of them."""

import ast
import re
import subprocess
import sys

import pytest
from network_hosts import ENVIRONMENT, TIMEOUT_S

import kvferry

HAS_UCX = "UCX" in [one.name for one in kvferry.backends() if one.unavailable is None]
needs_ucx = pytest.mark.skipif(not HAS_UCX, reason="this build has no UCX")
APART = {"KVFERRY_SAME_HOST": "0", "KVFERRY_CPUS": "16"}
THEIR_TCP = {"UCX": {"own_tcp": "no", "num_workers": 1}}

TELL_PORTS = """
import kvferry, sys
agent = kvferry.Agent("teller", backends=eval(sys.argv[1]))
print([(one.address, one.number, one.protocol) for one in agent.ports], flush=True)
sys.stdin.read()
"""
EVERY_WORKER = """
import threading, kvferry, numpy as np
backends = {one: {"num_workers": 4} for one in kvferry.Agent("default").backends}
theirs = np.random.default_rng(3).integers(256, size=1 << 20, dtype=np.uint8)
with kvferry.Agent("target", backends=backends) as target, target.register(theirs):
    print(len({one.number for one in target.ports}))
    for name, options in backends.items():
        ours = np.zeros((4, theirs.size), np.uint8)
        with kvferry.Agent(name, backends={name: options}) as agent, agent.register(ours):
            peer = agent.add_peer(target.metadata())
            for row in ours:  # each thread gets the next worker
                read = lambda: agent.read(row, peer, kvferry.Blocks.of(theirs)).wait()
                thread = threading.Thread(target=read)
                thread.start()
                thread.join()
        assert (ours == theirs).all()
"""
PAST_ITS_DEADLINE = """
import json, sys, kvferry, numpy as np
metadata, address = json.loads(sys.argv[1])
ours = np.zeros(64, np.uint8)
with kvferry.Agent("hasty") as agent, agent.register(ours):
    peer = agent.add_peer(bytes.fromhex(metadata))
    try:
        agent.read(ours, peer, kvferry.Blocks([(address, 64, 0)]), deadline=0.5).wait()
    except kvferry.StalledError as error:
        print(error)
"""


@pytest.fixture
def cable(network, initiator, target):
    return network.connect(initiator, "10.0.1.1/24", target, "10.0.1.2/24")


def run(host, *arguments, **variables):
    command = host.inside(sys.executable, "-c", *arguments)
    options = {"env": ENVIRONMENT | APART | variables, "timeout": TIMEOUT_S, "input": ""}
    return subprocess.run(command, capture_output=True, text=True, check=True, **options)


def start(host, backends, **variables):
    command = host.inside(sys.executable, "-c", TELL_PORTS, repr(backends))
    return ast.literal_eval(host.network.start(command, env=ENVIRONMENT | APART | variables)[1])


def filter_input(host, *rules):
    chain = f"type filter hook input priority 0; {'; '.join(rules)};"
    command = host.inside("nft", f"table inet test {{ chain c {{ {chain} }}; }}")
    subprocess.run(command, env=ENVIRONMENT, check=True)


def test_a_default_agent_has_one_port_and_tells_it(cable, target):
    target.ip(f"address add fd00::2/64 dev {cable[1]} nodad")
    told = start(target, None)
    assert sorted(told) == sorted(target.sockets())
    assert {address for address, _, _ in told} == {"127.0.0.1", "::1", "10.0.1.2", "fd00::2"}
    assert len({port for _, port, _ in told}) == 1

    log = run(
        target, TELL_PORTS, "None", KVFERRY_LOG_LEVEL="INFO", KVFERRY_PORT_RANGE="7000"
    ).stderr
    (line,) = re.findall(r"agent 'teller' listens on (.*)", log)
    assert line.startswith("port 7000/tcp of ")
    assert "10.0.1.2" in line


def test_one_port_serves_every_worker_of_every_backend(target):
    assert run(target, EVERY_WORKER).stdout.split() == ["1"]


def test_two_interfaces_may_have_one_address(network, cable, initiator, target):
    network.connect(initiator, None, target, "10.0.1.2/32")
    assert "error" not in initiator.move(target.serve(["TCP"], **APART), ["TCP"], **APART)


def test_ranks_share_a_range_until_it_is_exhausted(cable, target):
    backends = {"TCP": {}, "SPRAY": {"num_workers": 1}}
    for port in 7000, 7001:
        told = start(target, backends, KVFERRY_PORT_RANGE="7000-7001")
        assert {one[1:] for one in told} == {(port, "tcp"), (port, "udp")}
    for backend in "TCP", "SPRAY":
        refusal = target.refusal([backend], KVFERRY_PORT_RANGE="7000-7001")
        assert re.search(r"LimitError: all ports from 7000 to 7001.*Widen KVFERRY_PORT", refusal)
    own = start(target, {"TCP": {"port_range": "7100"}}, KVFERRY_PORT_RANGE="7000-7001")
    assert {port for _, port, _ in own} == {7100}


@needs_ucx
def test_the_range_holds_for_ucxs_own_tcp(cable, target):
    narrow = {"KVFERRY_PORT_RANGE": "7000-7001", "UCX_NET_DEVICES": cable[1]}
    assert sorted(start(target, THEIR_TCP, **narrow)) == [
        ("10.0.1.2", port, "tcp") for port in (7000, 7001)
    ]
    assert re.search("7000 to 7001.*Widen KVFERRY_PORT_RANGE", target.refusal(THEIR_TCP, **narrow))
    assert "cannot advertise" in target.refusal(THEIR_TCP, KVFERRY_ADVERTISE_ADDRESS="10.0.0.1")


@pytest.mark.parametrize(
    ("setting", "values", "complaint"),
    [
        ("PORT_RANGE", ["7001-7000", "7000-", "-7", "1-65536", "7000,7001", "http"], "a range as"),
        ("ADVERTISE_ADDRESS", ["node-1", "10.0.0", "10.0.0.1:0", "[::2", "[::2]7"], "takes IP"),
        ("ADVERTISE_ADDRESS", ["0.0.0.0", "::", "127.0.0.1"], "no other host"),
        ("ADVERTISE_ADDRESS", ["10.0.0.1:65535", "[fd00::1]:65530"], "past 65535"),
        ("ADVERTISE_ADDRESS", [",".join(["10.0.0.1"] * 5)], "over 4"),
        ("SOCKET_DIR", ["sockets"], "absolute"),
        ("SOCKET_DIR", [__file__], "no folder"),
        ("SOCKET_DIR", [f"{__file__}.absent"], "No such file"),
    ],
)
def test_a_bad_value_is_refused_by_name(monkeypatch, setting, values, complaint):
    monkeypatch.setenv("KVFERRY_TCP_INTERFACES", "lo")
    monkeypatch.setenv("KVFERRY_SAME_HOST", "1")
    monkeypatch.setenv("KVFERRY_PORT_RANGE", "7000-7007")
    for value in values:
        monkeypatch.setenv(f"KVFERRY_{setting}", value)
        for backend in "TCP", "SPRAY":
            with pytest.raises(kvferry.InvalidError, match=f"KVFERRY_{setting}.*{complaint}"):
                kvferry.Agent("refused", backends=[backend])


def test_an_advertised_port_needs_a_range(target):
    assert "which is not set" in target.refusal(["TCP"], KVFERRY_ADVERTISE_ADDRESS="10.0.0.1:7000")


@pytest.mark.parametrize(
    "backends", [["TCP"], ["SPRAY"], pytest.param(THEIR_TCP, marks=needs_ucx)], ids=str
)
def test_behind_a_firewall_the_error_names_the_port(cable, initiator, target, backends):
    settings = APART | {"KVFERRY_PORT_RANGE": "7000-7007", "KVFERRY_STALL_TIMEOUT_MS": "400"}
    rendezvous = target.serve(backends, **settings)
    filter_input(target, "policy drop")
    error = initiator.move(rendezvous, backends, **settings)["error"]
    assert re.search(r"while connecting; tried .*10\.0\.1\.2:700\d", error)


def test_the_error_has_each_address_with_its_fate(cable, initiator, target):
    for last in 3, 4:
        target.ip(f"address add 10.0.1.{last}/24 dev {cable[1]}")
    advertised = {"KVFERRY_ADVERTISE_ADDRESS": "10.0.1.3:8000,10.0.1.4"}
    rendezvous = target.serve(None, KVFERRY_PORT_RANGE="7000", **advertised, **APART)
    filter_input(target, "tcp dport 7000 drop")
    error = run(initiator, PAST_ITS_DEADLINE, rendezvous).stdout
    assert "10.0.1.3:8000 (Connection refused)" in error
    assert "10.0.1.4:7000 (no answer" in error
    assert "10.0.1.2" not in error
