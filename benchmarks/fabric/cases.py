"""What is measured: the traffic, the fault, the ceiling, and the targets that SPRAY must meet."""

from dataclasses import dataclass, replace

from benchmarks.fabric.endpoints import BLOCK_BYTES
from benchmarks.fabric.network import HOST_MBIT, SPINE_MBIT, SPINES
from benchmarks.fabric.traffic import Flow
from benchmarks.runner.suite import MIB

ALL_SPINES_MBIT = len(SPINES) * SPINE_MBIT
ONE_PAIR = (("a1", "b1"),)


@dataclass(frozen=True)
class Case:
    label: str
    flows: tuple[Flow, ...] = ONE_PAIR
    flow_bytes: int = 32 * MIB
    requests: int = 4
    budget_s: float = 2
    """A slow engine makes no more requests in a repeat once they have taken this long."""
    timeout_s: float = 20
    """A request that takes longer has stalled."""

    spine_mbit: int = SPINE_MBIT
    slow_spine_mbit: int | None = None
    loss: float = 0
    spine_dies_at_s: float | None = None
    """Counted from the post; 0 is before it."""

    min_share: float | None = None
    """Of the ceiling. A case without one is judged by its tail."""
    min_times_nixl: float | None = None
    max_retransmitted: float | None = None
    max_slowest: float | None = None
    """In multiples of the ideal time."""

    def shrunk(self, times: int) -> "Case":
        return replace(
            self,
            flow_bytes=max(self.flow_bytes // times, BLOCK_BYTES),
            requests=max(self.requests // times, 1),
            spine_dies_at_s=self.spine_dies_at_s and self.spine_dies_at_s / times,
        )

    @property
    def megabits(self) -> float:
        return len(self.flows) * self.flow_bytes * 8 / 1e6

    @property
    def ideal_s(self) -> float:
        """The time that the payload alone needs, with every working link full."""
        if self.spine_dies_at_s is not None:
            left = self.megabits - self.spine_dies_at_s * ALL_SPINES_MBIT
            return self.spine_dies_at_s + left / (ALL_SPINES_MBIT - SPINE_MBIT)
        spines = (len(SPINES) - 1) * self.spine_mbit + (self.slow_spine_mbit or self.spine_mbit)
        receivers = len({receiver for _, receiver in self.flows}) * HOST_MBIT
        return self.megabits / (min(spines, receivers) * (1 - self.loss))

    @property
    def ceiling_mbit(self) -> float:
        return self.megabits / self.ideal_s


CASES = {
    "pair": Case("One pair", min_share=0.9, min_times_nixl=3.5, max_retransmitted=0.01),
    "four-pairs": Case(
        "Four pairs",
        flows=tuple((f"a{n}", f"b{n}") for n in range(1, 5)),
        flow_bytes=8 * MIB,
        min_share=0.9,
        max_slowest=1.2,
    ),
    "slow-spine": Case(
        "Slow spine", slow_spine_mbit=SPINE_MBIT // 10, min_share=0.87, max_retransmitted=0.03
    ),
    "dead-before": Case("Spine dead before", spine_dies_at_s=0, timeout_s=3, min_share=0.88),
    "dead-during": Case("Spine dies during", spine_dies_at_s=0.05, timeout_s=3, min_share=0.88),
    "loss-1": Case("1% loss", loss=0.01, min_share=0.88),
    "loss-5": Case("5% loss", loss=0.05, min_share=0.78),
    "incast": Case(
        "Incast, 8 to 1",
        flows=tuple((f"a{n}", "b1") for n in range(1, 9)),
        flow_bytes=MIB // 4,
        requests=100,
        budget_s=8,
        spine_mbit=1000,
    ),
}
