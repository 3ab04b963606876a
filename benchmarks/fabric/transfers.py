"""Measures the engines in one case, and derives each one's figures from its samples."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from benchmarks.fabric.cases import CASES, Case
from benchmarks.fabric.cores import cores_awake
from benchmarks.fabric.engines import ENGINES, USABLE
from benchmarks.fabric.network import SPINES, Fabric, build_fabric
from benchmarks.fabric.traffic import Interruption, Traffic, hosts_of, start_traffic
from benchmarks.runner.process import BenchError, Figures
from benchmarks.runner.results import Samples
from benchmarks.runner.suite import OPERATIONS, Options

SENT = "kvferry_spray_sent_bytes_total"
RETRANSMITTED = "kvferry_spray_resent_bytes_total"
FAULTY_SPINE = SPINES[0]


def _apply_fault(fabric: Fabric, case: Case) -> Interruption | None:
    if case.slow_spine_mbit:
        fabric.set_speed(FAULTY_SPINE, case.slow_spine_mbit)
    if case.loss:
        fabric.lose(case.loss)
    if case.spine_dies_at_s:
        return Interruption(case.spine_dies_at_s, fabric.arm_death(FAULTY_SPINE))
    if case.spine_dies_at_s == 0:
        fabric.lose(1, (FAULTY_SPINE,))
    return None


def _counters(fabric: Fabric, traffic: Traffic, case: Case) -> Figures:
    """What the senders put on the wire, what any queue dropped, and SPRAY's own counts."""
    queues = fabric.queues()
    senders = [fabric.sent(sender) for sender, _ in case.flows]
    counters: Figures = {
        "wire bytes": sum(size for size, _ in senders),
        "wire packets": sum(packets for _, packets in senders),
        "queue drops": sum(queue.drops for queue in queues.values()),
    }
    for name, series in ("sent bytes", SENT), ("retransmitted bytes", RETRANSMITTED):
        if (value := traffic.counter(series)) is not None:
            counters[name] = value
    return counters


def _run_requests(
    fabric: Fabric, traffic: Traffic, case: Case, requests: int | None
) -> Iterator[Figures]:
    """Yields the figures of each request, and then those of all together."""
    interruption = _apply_fault(fabric, case)
    before = _counters(fabric, traffic, case)
    seconds: list[float] = []
    # A spine can die only once under the same connections.
    for _ in range(1 if interruption else requests or case.requests):
        outcome = traffic.run(case.flow_bytes, case.timeout_s, interruption)
        if outcome.seconds is None:
            yield {"stalls": 1}
            break
        yield {"seconds": outcome.seconds, "skew s": outcome.skew_s}
        seconds.append(outcome.seconds)
        if requests is None and sum(seconds) > case.budget_s:
            break
    if seconds:
        yield {"mean seconds": statistics.mean(seconds)}
    after = _counters(fabric, traffic, case)
    yield {name: value - before.get(name, 0) for name, value in after.items()}


def measure(case_name: str, options: Options, samples: Samples) -> None:
    """Each round has a new fabric and new agents, and so draws its paths afresh."""
    case = CASES[case_name].shrunk(options.shrink)
    engines = options.chosen(ENGINES, *(name for name in USABLE if name != "ucx"))
    flows = list(case.flows)

    def take_turn(name: str, operation: str) -> Figures:
        engine, python = engines[name], options.python(engines[name])
        seed = 1 + len(samples.all(name, operation).get("seed", []))
        try:
            with (
                build_fabric(hosts_of(flows), case.spine_mbit, seed) as fabric,
                start_traffic(fabric, engine, flows, operation, case.flow_bytes, python) as traffic,
                cores_awake(),
            ):
                for figures in _run_requests(fabric, traffic, case, options.requests):
                    samples.add(name, operation, figures)
        except BenchError as error:
            raise BenchError(f"{operation} by {name}: {error}") from None
        return {"seed": seed}

    samples.take_turns(engines, options.operations, take_turn, options.rounds)


@dataclass(frozen=True)
class Cell:
    """One engine in one case and direction."""

    engine: str
    case: Case
    operation: str
    values: dict[str, list[float]]

    def total(self, figure: str) -> float:
        return sum(self.values.get(figure, []))

    @property
    def seconds(self) -> list[float]:
        return self.values.get("seconds", [])

    @property
    def stalled(self) -> str:
        """In how many rounds, as text; empty if in none."""
        stalls = self.total("stalls")
        return f"stalled in {stalls:g} of {len(self.values['seed'])}" if stalls else ""

    @property
    def mbit(self) -> float:
        """By mean time, since a median would hide timeouts and unlucky paths. 0 after a stall."""
        if self.stalled:
            return 0
        return self.case.megabits / statistics.mean(self.values["mean seconds"])

    @property
    def share(self) -> float:
        return self.mbit / self.case.ceiling_mbit

    def percentile_s(self, percent: float) -> float:
        return math.inf if self.stalled else float(np.percentile(self.seconds, percent))

    @property
    def dropped(self) -> float:
        return self.total("queue drops") / self.total("wire packets")

    @property
    def wire_over_payload(self) -> float:
        return self.total("wire bytes") * 8 / 1e6 / (len(self.seconds) * self.case.megabits)

    @property
    def retransmitted(self) -> float | None:
        if "retransmitted bytes" not in self.values or not self.total("sent bytes"):
            return None
        return self.total("retransmitted bytes") / self.total("sent bytes")


def cells_of(case_name: str, samples: Samples) -> list[Cell]:
    case = CASES[case_name].shrunk(samples.shrink)
    return [
        Cell(engine, case, operation, values)
        for operation in OPERATIONS
        for engine in ENGINES
        if (values := samples.all(engine, operation))
    ]
