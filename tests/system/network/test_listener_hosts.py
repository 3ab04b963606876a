"""Whom a metadata listener serves, between hosts that are network namespaces."""

import subprocess
import sys

import pytest
from network_hosts import ENVIRONMENT, TIMEOUT_S

SECRET = {"KVFERRY_SECRET": "0123456789abcdef0123456789abcdef"}
V4, SECOND_V4, V6 = "10.0.1.2", "10.0.1.3", "fd00::2"
OWN = 'kvferry.Agent("listener", backends=["TCP"], listen={})'
NIXL = 'nixl.nixl_agent("listener", nixl.nixl_agent_config(True, True, 0, backends=["TCP"]))'
LATER_BACKEND = (
    NIXL.replace('["TCP"]', "[]") + '; agent.create_backend("TCP", {"interfaces": "far2"})'
)
LISTEN = """
import sys, kvferry
from kvferry import nixl
agent = {}
print(agent.listen_port, flush=True)
sys.stdin.read()
"""
CALL = """
import sys, kvferry
with kvferry.Agent("caller", backends=["TCP"]) as agent:
    for host in sys.argv[2:]:
        for call in (lambda at: agent.fetch("listener", at=at), agent.publish, agent.withdraw):
            try:
                call(at=(host, int(sys.argv[1])))
                print("served")
            except kvferry.Error as error:
                print(error)
"""
ASK_FROM = """
import socket, sys
port, source, address = sys.argv[1:]
with socket.create_connection((address, port), source_address=(source, 0)) as client:
    client.sendall((13).to_bytes(8, "little") + b"NIXLCOMM:SEND")
    print(client.makefile("rb").read(21)[-4:].decode())
"""
METRICS = {"NIXL_TELEMETRY_ENABLE": "y", "NIXL_TELEMETRY_EXPORTER": "prometheus"}
METRICS_PORT = 9090
LOOPBACK = {"127.0.0.1", "::1"}
FIRST_CABLE = LOOPBACK | {f"{address}%far1" for address in (V4, SECOND_V4, V6)}
SECOND_CABLE = LOOPBACK | {"10.0.2.2%far2"}


@pytest.fixture(autouse=True)
def cables(network, initiator, target):
    near, far = network.connect(initiator, "10.0.1.1/24", target, f"{V4}/24")
    initiator.ip(f"address add fd00::1/64 dev {near} nodad")
    target.ip(f"address add {V6}/64 dev {far} nodad")
    target.ip(f"address add {SECOND_V4}/24 dev {far}")


def listen(host, agent, variables):
    command = host.inside(sys.executable, "-c", LISTEN.format(agent))
    return host.network.start(command, env=ENVIRONMENT | variables)[1].strip()


def call(host, port, addresses, variables):
    """What came of a fetch, a publish and a withdrawal at each address."""
    command = host.inside(sys.executable, "-c", CALL, port, *addresses)
    output = subprocess.check_output(
        command, env=ENVIRONMENT | variables, text=True, timeout=TIMEOUT_S
    )
    assert len(output.splitlines()) == 3 * len(addresses), output
    return set(output.splitlines())


@pytest.mark.parametrize(
    ("agent", "variables"),
    [
        (OWN.format(0), {}),
        (NIXL, {}),
        (OWN.format(("", 0)), {"KVFERRY_LISTEN_ADDRESS": ",", "KVFERRY_SECRET": ""}),
    ],
    ids=["kvferry", "nixl", "empty settings"],
)
def test_by_default_a_listener_serves_only_its_own_host(initiator, target, agent, variables):
    port = listen(target, agent, variables)
    assert call(target, port, ["127.0.0.1", "::1", V4, SECOND_V4, V6], {}) == {"served"}
    for refusal in call(initiator, port, [V4, V6], {}) | call(initiator, port, [V4], SECRET):
        assert "KVFERRY_SECRET" in refusal
        assert "KVFERRY_LISTEN_ADDRESS" in refusal


@pytest.mark.parametrize(
    ("agent", "variables", "addresses"),
    [
        (OWN.format((V4, 0)), {}, [V4]),
        (NIXL, {"KVFERRY_LISTEN_ADDRESS": "0.0.0.0,::"}, [V4, V6]),
        (OWN.format(0), SECRET, [V4, V6]),
    ],
    ids=["address", "every interface", "secret"],
)
def test_an_address_or_a_secret_lets_other_hosts_in(initiator, target, agent, variables, addresses):
    port = listen(target, agent, variables)
    assert call(initiator, port, addresses, variables) == {"served"}


def test_a_sidecar_proxys_source_address_is_not_the_own_host(target):
    target.ip("address add ::6/128 dev lo")
    port = listen(target, OWN.format(0), {})
    for source, address, answer in [
        ("127.0.0.6", V4, "DONE"),
        ("127.0.0.6", "127.0.0.1", "DONE"),
        ("127.0.0.1", V4, "DONE"),
        ("::6", V6, "DONE"),
        ("127.0.0.1", "127.0.1.1", "LOAD"),  # where Debian puts the host's name
        (V4, SECOND_V4, "LOAD"),
    ]:
        command = target.inside(sys.executable, "-Sc", ASK_FROM, port, source, address)
        output = subprocess.check_output(command, env=ENVIRONMENT, text=True, timeout=TIMEOUT_S)
        assert output.strip() == answer, (source, address)


def addresses_on(host, port):
    return {address for address, number, _ in host.sockets() if number == int(port)}


def with_options(backends):
    return f'kvferry.Agent("listener", backends={backends}, listen=0)'


@pytest.mark.parametrize(
    ("agent", "variables", "expected"),
    [
        (OWN.format(0), {}, {"*"}),
        (OWN.format(0), {"KVFERRY_TCP_INTERFACES": "far2"}, SECOND_CABLE),
        (NIXL, {"UCX_NET_DEVICES": "^far1"}, SECOND_CABLE),
        (NIXL, {"UCX_NET_DEVICES": "far2", "KVFERRY_TCP_INTERFACES": "all"}, {"*"}),
        (with_options({"TCP": {"interfaces": "far2"}}), {}, SECOND_CABLE),
        (
            with_options({"TCP": {"interfaces": "far1"}, "SPRAY": {"interfaces": "far2"}}),
            {},
            FIRST_CABLE | SECOND_CABLE,
        ),
        (LATER_BACKEND, {}, SECOND_CABLE),
        (with_options(["POSIX"]), {"UCX_NET_DEVICES": "absent0:1"}, LOOPBACK),
    ],
    ids=["free", "variable", "exclusion", "all", "option", "two options", "later", "nothing left"],
)
def test_an_excluded_interface_has_neither_listener_nor_metrics(
    network, initiator, target, agent, variables, expected
):
    network.connect(initiator, "10.0.2.1/24", target, "10.0.2.2/24")
    port = listen(target, agent, variables | METRICS)
    assert addresses_on(target, port) == expected
    assert addresses_on(target, METRICS_PORT) == expected


def test_a_confined_listener_serves_whom_it_otherwise_would(initiator, target):
    confined = {"KVFERRY_TCP_INTERFACES": "far1"}
    port = listen(target, OWN.format(0), confined)
    assert call(target, port, ["127.0.0.1", "::1", V4, V6], confined) == {"served"}
    assert all("KVFERRY_SECRET" in refusal for refusal in call(initiator, port, [V4, V6], {}))
    port = listen(target, OWN.format(0), confined | SECRET)
    assert call(initiator, port, [V4, V6], SECRET) == {"served"}


def test_the_listener_and_the_metrics_may_be_given_an_excluded_interface(target):
    own = {"KVFERRY_LISTEN_ADDRESS": V4, "KVFERRY_PROMETHEUS_INTERFACES": "far1"}
    port = listen(target, NIXL, {"KVFERRY_TCP_INTERFACES": "lo"} | own | METRICS)
    assert addresses_on(target, port) == {V4}
    assert addresses_on(target, METRICS_PORT) == FIRST_CABLE
