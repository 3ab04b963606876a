"""SPRAY's libfabric wire between hosts, on the `udp` provider of each libfabric at hand."""

import pytest
from libfabric_hosts import APART, NEWEST, command
from network_agent import POOL_BYTES

BY_VARIABLES = {"UCCL_P2P_TRANSPORT": "efa", "KVFERRY_SPRAY_PROVIDER": "udp"}


def spray(**options):
    return {"SPRAY": {"wire": "libfabric", "provider": "udp", "num_workers": "1", **options}}


def test_each_controller_reaches_another_release(network, initiator, target):
    near, _ = network.connect(initiator, "10.0.1.1/24", target, "10.0.1.2/24")
    rendezvous = target.serve(spray(), **APART, **NEWEST)
    for cc in "swift", "timely", "eqds":
        outcome = initiator.move(rendezvous, spray(cc=cc), **APART)
        assert f"SPRAY over libfabric udp on {near}, 64 paths, {cc}" in outcome["reason"]


def test_ipv6_works_and_does_not_mix_with_ipv4(network, initiator, target):
    near, far = network.connect(initiator, "fd00:1::1/64", target, "fd00:1::2/64")
    rendezvous = target.serve(spray(), **APART)
    assert "libfabric udp" in initiator.move(rendezvous, spray(), **APART, **NEWEST)["reason"]
    initiator.ip(f"address add 10.0.1.1/24 dev {near}")
    target.ip(f"address add 10.0.1.2/24 dev {far}")
    with pytest.raises(AssertionError, match=r"MismatchError.*addresses are of different kinds"):
        initiator.move(rendezvous, spray(), **APART)


def test_two_interfaces_are_used_together(network, initiator, target):
    cables = [
        network.connect(initiator, f"10.0.{n}.1/24", target, f"10.0.{n}.2/24")[0] for n in (1, 2)
    ]
    outcome = initiator.move(target.serve(spray(), **APART), spray(), **APART)
    assert all(name in outcome["reason"] for name in cables)
    assert sum(initiator.sent(name)["bytes"] for name in cables) > POOL_BYTES


@pytest.mark.parametrize("chooser", ["SPRAY", "TCP"])
def test_interfaces_confine_the_endpoints(network, initiator, target, chooser):
    """TCP is added later, so its choice narrows endpoints that are open already."""
    unused, _ = network.connect(initiator, "10.0.1.1/24", target, "10.0.1.2/24")
    near, far = network.connect(initiator, "10.0.2.1/24", target, "10.0.2.2/24")

    def confined(name):
        if chooser == "SPRAY":
            return spray(interfaces=name)
        return spray() | {"TCP": {"interfaces": name}}

    outcome = initiator.move(target.serve(confined(far), **APART), confined(near), **APART)
    assert f"libfabric udp on {near}," in outcome["reason"]
    assert initiator.sent(unused)["bytes"] < POOL_BYTES / 20
    assert not [address for address, _ in target.listening() if address.startswith("10.0.1.")]


def test_what_cannot_be_had_is_refused_by_name(target, tmp_path):
    for provider in "no_such", "tcp", "^efa", "":
        error = target.refusal(spray(provider=provider))
        assert f"option provider is '{provider}'" in error
        assert "udp" in error.split("It finds some for:")[1]
    assert "FI_PROVIDER is set" in target.refusal(spray(), FI_PROVIDER="tcp")
    (tmp_path / "libfabric.so.1").write_text("not a library")
    assert "Install libfabric" in target.refusal(spray(), LD_LIBRARY_PATH=str(tmp_path))


def test_the_command_shows_it(target):
    assert "lo libfabric udp" in command(target, "info")
    doctor = command(target, "doctor --only routes --backend SPRAY", **BY_VARIABLES)
    assert "SPRAY over libfabric udp on lo" in doctor
    line = "bench --backend=SPRAY --check_consistency --num_iter=16 --max_block_size=4096"
    assert "relay" in command(target, line, **BY_VARIABLES)
