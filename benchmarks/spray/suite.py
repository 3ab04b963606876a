"""The speed suite's requests, on SPRAY and on TCP."""

from collections.abc import Iterator

from benchmarks.runner.results import Samples
from benchmarks.runner.suite import Part, Suite
from benchmarks.runner.targets import Target
from benchmarks.speed.comparisons import Comparison
from benchmarks.speed.engines import kvferry_on

MIN_SHARE = 0.5
COMPARISON = Comparison(
    "Loopback", {route: kvferry_on(route.upper(), route) for route in ("spray", "tcp")}
)


def targets(samples: Samples) -> Iterator[Target]:
    for case in COMPARISON.cases:
        spray, tcp = (samples.medians(name, case.name).get("GB/s") for name in ("spray", "tcp"))
        if spray and tcp:
            yield Target(f"{case.name}: SPRAY, of TCP", spray / tcp, "x", MIN_SHARE, at_least=True)


SUITE = Suite(
    {"loopback": Part(COMPARISON.measure, COMPARISON.tables, targets)}, list(COMPARISON.engines)
)
