"""That the fabric has the faults it is given, and that the benchmark notices what it should."""

import pytest

from benchmarks.fabric.cases import CASES
from benchmarks.fabric.engines import ENGINES
from benchmarks.fabric.hosts import start_host
from benchmarks.fabric.network import SPINES
from benchmarks.fabric.pool_host import PoolHost
from benchmarks.fabric.suite import SUITE
from benchmarks.fabric.traffic import start_traffic
from benchmarks.runner.process import BenchError
from benchmarks.runner.report import print_report
from benchmarks.runner.results import Samples
from benchmarks.runner.suite import MIB


def test_loss_is_repaired_and_a_dead_fabric_is_a_stall(fabric):
    flows = [("a1", "b1")]
    with start_traffic(fabric, ENGINES["tcp"], flows, "READ", 4 * MIB) as traffic:
        assert fabric.packets_lost() == 0
        fabric.lose(0.05)
        assert traffic.run(4 * MIB, 60).seconds is not None
        assert fabric.packets_lost() > 0
        assert traffic.counter("agent_rx_bytes_total") == 8 * MIB

        for spine in SPINES:
            fabric.arm_death(spine)()
        assert traffic.run(MIB, 0.3).seconds is None


def test_blocks_that_never_came_fail_the_check(fabric):
    with (
        start_host(fabric, "b1", PoolHost, ENGINES["tcp"], 8, False) as host,
        pytest.raises(BenchError, match="2 blocks hold wrong bytes, the first being 3"),
    ):
        host.call("check_and_clear", [("a1", [0, 1], [5, 3])])


@pytest.mark.parametrize(
    ("engine", "case", "times_ideal", "figures", "missed"),
    [
        ("swift", "loss-5", 1.25, {}, 0),
        ("swift", "loss-5", 1.3, {}, 1),
        ("timely", "loss-5", 1.5, {}, 0),
        ("eqds", "dead-during", 1, {"stalls": 1}, 1),
        ("tcp", "dead-during", 1, {"stalls": 1}, 0),
        ("swift", "pair", 1, {"sent bytes": 1000, "retransmitted bytes": 9}, 0),
        ("swift", "pair", 1, {"sent bytes": 1000, "retransmitted bytes": 11}, 1),
        ("swift", "pair", 1, {}, 1),
        ("eqds", "incast", 1.4, {"queue drops": 11}, 2),
        ("timely", "incast", 1.9, {"queue drops": 11}, 0),
    ],
)
def test_verdicts(engine, case, times_ideal, figures, missed):
    seconds, samples = times_ideal * CASES[case].ideal_s, Samples()
    samples.add(engine, "READ", {"seed": 1, "seconds": seconds, "mean seconds": seconds})
    samples.add(engine, "READ", {"skew s": 0, "wire packets": 1000, **figures})
    assert print_report(SUITE.parts, {case: samples}) == missed
