"""UCX's own TCP ports check no key and no address, so they open only on request."""

import pytest

import kvferry

pytestmark = pytest.mark.skipif(
    "UCX" not in [one.name for one in kvferry.backends() if one.unavailable is None],
    reason="this build has no UCX",
)

APART = {"KVFERRY_SAME_HOST": "0", "KVFERRY_CPUS": "2"}


def ports_of(host, backends, **variables):
    with host.network.scope():
        host.serve(backends, **variables, **APART)
        return sorted(host.sockets())


def addresses_of(host, backends, **variables):
    return [address for address, _, _ in ports_of(host, backends, **variables)]


def test_only_own_tcp_no_opens_more_ports_than_tcp_does(network, initiator, target):
    network.connect(initiator, "10.0.1.1/24", target, "10.0.1.2/24")
    ours = addresses_of(target, ["TCP"])
    for variables in [
        {},
        {"UCX_TLS": "tcp"},
        {"UCX_TLS": "^sysv", "UCX_TCP_NODELAY": "y"},
        {"UCX_TLS": "all", "KVFERRY_UCX_UCX_ERROR_HANDLING_MODE": "none"},
    ]:
        assert addresses_of(target, ["UCX"], **variables) == ours, variables
    assert len(addresses_of(target, {"UCX": {"own_tcp": "no"}})) > len(ours)


def test_ucxs_ports_keep_to_the_named_interface_too(network, initiator, target):
    for n in 1, 2:
        network.connect(initiator, f"10.0.{n}.1/24", target, f"10.0.{n}.2/24")
    addresses = addresses_of(target, {"UCX": {"own_tcp": "no"}}, KVFERRY_TCP_INTERFACES="far2")
    assert addresses == ["10.0.2.2", "10.0.2.2%far2"]


def test_ucxs_range_of_ports_holds_for_our_tcp(network, initiator, target):
    network.connect(initiator, "10.0.1.1/24", target, "10.0.1.2/24")
    narrow = {"UCX_TCP_PORT_RANGE": "7000", "KVFERRY_PORT_RANGE": "8000", "UCX_TLS": "tcp", **APART}
    rendezvous = target.serve(None, **narrow)
    assert {port for _, port, _ in target.sockets()} == {7000}
    reason = initiator.move(rendezvous, None, **narrow)["reason"]
    assert "TCP to 10.0.1.2:7000, in place of UCX" in reason

    assert "all ports from 7000 to 7000 are taken" in target.refusal(None, **narrow)
    assert "'7001-7000'" in target.refusal(["TCP"], UCX_TCP_PORT_RANGE="7001-7000")
    in_code = {"UCX": {"engine_config": "TCP_PORT_RANGE=7100-7200"}}
    assert {port for _, port, _ in ports_of(initiator, in_code)} == {7100}


def test_our_tcp_serves_where_ucxs_cannot(network, initiator, target):
    near, _ = network.connect(initiator, None, target, "10.0.1.2/24")
    initiator.ip("link add bridge0 up type bridge")
    initiator.ip(f"link set {near} master bridge0")
    initiator.ip("address add 10.0.1.1/24 dev bridge0")
    asking = {"UCX": {"own_tcp": "no"}}
    outcome = initiator.move(target.serve(asking, **APART), asking, **APART)
    assert "in place of UCX" in outcome["reason"]
    assert "passes over bridges" in outcome["log"]


def test_a_peer_without_a_network_in_common_is_named(network, initiator, target):
    network.connect(initiator, "10.0.1.1/24", target, "10.0.1.2/24")
    error = initiator.move(target.serve(["UCX"], UCX_TLS="^tcp"), ["UCX"], **APART)["error"]
    assert "no network in common with peer 'target'" in error
