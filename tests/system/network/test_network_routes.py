import pytest

import kvferry

APART = {"KVFERRY_SAME_HOST": "0"}


class Family:
    def __init__(self, template, prefix, as_printed):
        self.template, self.prefix, self.as_printed = template, prefix, as_printed

    def address(self, subnet, host):
        return f"{self.template.format(subnet, host)}/{self.prefix}"

    def printed(self, subnet, host):
        return self.as_printed.format(self.template.format(subnet, host))


@pytest.fixture(params=["IPv4", "IPv6"])
def family(request):
    if request.param == "IPv4":
        return Family("10.0.{}.{}", 24, "{}:")
    return Family("fd00:{}::{}", 64, "[{}]:")


def test_tcp_finds_the_one_interface_that_reaches_the_peer(network, initiator, target, family):
    # The same address on both, as container bridges have.
    initiator.add_dead_end(family.address(1, 1))
    target.add_dead_end(family.address(1, 1))
    # One subnet in name only, which is tried first and never answers.
    initiator.add_dead_end(family.address(2, 1))
    target.add_dead_end(family.address(2, 2))
    # No route.
    target.add_dead_end(family.address(3, 2))
    # The way, with an address that only a route leads to.
    near, far = network.connect(initiator, family.address(4, 1), target, family.address(5, 2))
    initiator.ip(f"route add {family.address(5, 2).split('/')[0]} dev {near}")
    target.ip(f"route add {family.address(4, 1).split('/')[0]} dev {far}")

    outcome = initiator.move(target.serve(["TCP"], **APART), ["TCP"], **APART)
    assert f"TCP to {family.printed(5, 2)}" in outcome["reason"]
    assert outcome["log"] == ""


@pytest.mark.parametrize("subnet", [1, 2])
def test_the_target_chooses_among_interfaces_that_work(network, initiator, target, family, subnet):
    cables = {
        n: network.connect(initiator, family.address(n, 1), target, family.address(n, 2))
        for n in (1, 2)
    }
    rendezvous = target.serve({"TCP": {"interfaces": cables[subnet][1]}}, **APART)
    assert family.printed(subnet, 2) in initiator.move(rendezvous, ["TCP"], **APART)["reason"]


def test_an_unreachable_peer_lists_what_was_tried(initiator, target, family):
    target.add_dead_end(family.address(1, 2))
    target.add_dead_end(family.address(2, 2))
    error = initiator.move(target.serve(["TCP"], **APART), ["TCP"], **APART)["error"]
    for part in "peer 'target'", family.printed(1, 2), family.printed(2, 2), "unreachable":
        assert part in error


def test_another_hosts_loopback_is_never_tried(initiator, target):
    error = initiator.move(target.serve(["TCP"], **APART), ["TCP"], **APART)["error"]
    assert "only on another host's loopback" in error


@pytest.mark.parametrize("backend", ["TCP", "UCX"])
def test_containers_fall_back_to_the_network_and_say_why(network, initiator, target, backend):
    if backend not in [one.name for one in kvferry.backends() if one.unavailable is None]:
        pytest.skip(f"this build has no {backend}")
    network.connect(initiator, "10.0.1.1/24", target, "10.0.1.2/24")
    rendezvous = target.serve([backend])

    outcome = initiator.move(rendezvous, [backend])
    assert "error" not in outcome
    assert (outcome["backend"], outcome["route"]) == (backend, "relay")
    assert outcome["reason"].startswith("shared memory failed (cannot reach")
    assert outcome["log"].count("takes the slower network route") == 1

    assert target.move(rendezvous, [backend])["route"] == "shared_memory"
