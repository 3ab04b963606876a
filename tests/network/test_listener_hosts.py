"""Whom a metadata listener serves, between hosts that are network namespaces."""

import subprocess
import sys

import pytest
from network_hosts import ENVIRONMENT, PATIENCE

SECRET = {"KVFERRY_SECRET": "0123456789abcdef0123456789abcdef"}
V4, SECOND_V4, V6 = "10.0.1.2", "10.0.1.3", "fd00::2"
OWN = 'kvferry.Agent("listener", backends=["TCP"], listen={})'
NIXL = 'nixl.nixl_agent("listener", nixl.nixl_agent_config(True, True, 0, backends=["TCP"]))'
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
        command, env=ENVIRONMENT | variables, text=True, timeout=PATIENCE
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
