"""SPRAY across a leaf-spine network with faults. `Traffic.run` checks every byte."""

import pytest
from network_hosts import why_no_xdp

from benchmarks.fabric.engines import ENGINES
from benchmarks.fabric.network import SPINES
from benchmarks.fabric.traffic import Interruption, start_traffic
from benchmarks.runner.suite import MIB

REQUEST_BYTES = 8 * MIB
TIMEOUT_S = 60


def carried(fabric):
    """The bytes that each spine has passed toward the receiver."""
    queues = fabric.queues()
    return [queues[spine, "lb"].bytes for spine in SPINES]


def check_loss(fabric, traffic):
    fabric.lose(0.05)
    before = carried(fabric)
    assert traffic.run(REQUEST_BYTES, TIMEOUT_S).seconds is not None
    assert fabric.packets_lost() > 0
    # More than acknowledgements and probes could account for.
    for earlier, later in zip(before, carried(fabric), strict=True):
        assert later - earlier > REQUEST_BYTES / 100


def check_dying_spine(fabric, traffic):
    fabric.lose(0)
    # Slow spines keep the request running for most of a second, however fast the machine is.
    for spine in SPINES:
        fabric.set_speed(spine, 25)
    death = Interruption(0.05, fabric.arm_death(SPINES[0]))
    assert fabric.packets_lost() == 0
    assert traffic.run(REQUEST_BYTES, TIMEOUT_S, death).seconds is not None
    assert fabric.packets_lost() > 0


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
@pytest.mark.parametrize("name", ["swift", "timely", "eqds", "xdp"])
def test_bytes_arrive_despite_loss_and_a_dying_spine(fabric, name, operation):
    if name == "xdp" and why_no_xdp():
        pytest.skip(why_no_xdp())
    engine, flows = ENGINES[name], [("a1", "b1")]
    with start_traffic(fabric, engine, flows, operation, REQUEST_BYTES) as traffic:
        check_loss(fabric, traffic)
        check_dying_spine(fabric, traffic)
