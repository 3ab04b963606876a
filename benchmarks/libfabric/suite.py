"""The speed suite's requests, on LIBFABRIC and as one get or put for each block."""

from collections.abc import Iterator

from benchmarks.runner.results import Samples
from benchmarks.runner.suite import Part, Suite
from benchmarks.runner.targets import Target
from benchmarks.speed.comparisons import Comparison, medians
from benchmarks.speed.engines import SpeedEngine, kvferry_on

COMPARISON = Comparison(
    "tcp provider",
    {
        "libfabric": kvferry_on("LIBFABRIC", "libfabric"),
        "read": SpeedEngine("fi_read for each", "baseline", "read", program="libfabric_limits"),
        "write": SpeedEngine("fi_write for each", "baseline", "write", program="libfabric_limits"),
    },
)
# A case, the loop that it is held to, and by how much.
MARKS = (
    ("READ 4 KiB", "read", 5),
    ("WRITE 4 KiB", "read", 5),
    ("READ 2 MiB", "read", 0.85),
    ("WRITE 2 MiB", "write", 0.85),
)


def targets(samples: Samples) -> Iterator[Target]:
    for case, loop, mark in MARKS:
        ours, bare = (medians(samples, name, case).get("GB/s") for name in ("libfabric", loop))
        if ours and bare:
            yield Target(f"{case}: of fi_{loop}", ours / bare, "x", mark, at_least=True)


SUITE = Suite(
    {"tcp": Part(COMPARISON.measure, COMPARISON.tables, targets)}, list(COMPARISON.engines)
)
