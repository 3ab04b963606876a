"""That the fabric has the faults it is given, and that the benchmark notices what it should."""

import sys

import pytest

from fabric import report
from fabric.cases import CASES, MIB
from fabric.contenders import CONTENDERS
from fabric.network import SPINES, FabricError
from fabric.remote import start_remote
from fabric.results import Cell, Results
from fabric.traffic import start_traffic


def test_loss_is_repaired_and_a_dead_fabric_is_a_stall(fabric):
    flows = [("a1", "b1")]
    with start_traffic(
        fabric, sys.executable, CONTENDERS["tcp"], flows, "READ", 4 * MIB
    ) as traffic:
        assert fabric.packets_lost() == 0
        fabric.lose(0.05)
        assert traffic.run(4 * MIB, 60).seconds is not None
        assert fabric.packets_lost() > 0
        assert traffic.counter("agent_rx_bytes_total") == 8 * MIB

        for spine in SPINES:
            fabric.arm_death(spine)()
        assert traffic.run(MIB, 0.3).seconds is None


def test_blocks_that_never_came_fail_the_check(fabric):
    arguments = "fabric.pool_host:PoolHost", "b1", CONTENDERS["tcp"], 8, False
    with start_remote(fabric, "b1", sys.executable, *arguments) as host:
        host.answer()
        with pytest.raises(FabricError, match="2 blocks hold wrong bytes, the first being 3"):
            host.call("check_and_clear", [("a1", [0, 1], [5, 3])])


@pytest.mark.parametrize(
    ("contender", "case", "times_ideal", "figures", "missed"),
    [
        ("swift", "loss-5", 1.25, {}, 0),
        ("swift", "loss-5", 1.3, {}, 1),
        ("timely", "loss-5", 1.5, {}, 0),
        ("eqds", "dead-during", 1, {"stalls": 1}, 1),
        ("tcp", "dead-during", 1, {"stalls": 1}, 0),
        ("swift", "pair", 1, {"sent_bytes": 1000, "resent_bytes": 9}, 0),
        ("swift", "pair", 1, {"sent_bytes": 1000, "resent_bytes": 11}, 1),
        ("swift", "pair", 1, {}, 1),
        ("eqds", "incast", 1.4, {"queue_drops": 11}, 2),
        ("timely", "incast", 1.9, {"queue_drops": 11}, 0),
    ],
)
def test_verdicts(tmp_path, contender, case, times_ideal, figures, missed):
    seconds = [[times_ideal * CASES[case].ideal_s]]
    cell = Cell(contender, case, "READ", seconds, wire_packets=1000, **figures)
    Results({cell.key: cell}).save(tmp_path / "results.json")
    assert report.print_all(Results.load(tmp_path / "results.json")) == missed
