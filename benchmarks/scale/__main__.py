"""Measures how time grows with size, and how long a small request takes beside a large one.

Times are compared only with others from the same run. It fails if a mark is missed.
"""

import argparse
import sys
from collections.abc import Iterator

from marks import Mark, print_marks
from scale.fairness import small_beside_bulk
from scale.growth import WORKLOADS
from scale.hosts import ROUTES, in_new_process

# Ten times the data no longer fits the same cache, and trees get deeper. Work that grew with the
# square of the size would give ten.
MOST_GROWTH = 2


def growth_mark(name: str, route: str, repeats: int) -> Mark:
    workload, largest, _ = WORKLOADS[name]
    sizes = largest // 10, largest
    usual, large = (
        min(in_new_process(workload, route, size).seconds for _ in range(repeats)) for size in sizes
    )
    return Mark(
        f"{route}: time for each of {sizes[1]:,} {name}",
        (large / sizes[1]) / (usual / sizes[0]),
        "x",
        MOST_GROWTH,
        detail=f"{large * 1e3:.1f} ms, and {usual * 1e3:.1f} ms for {sizes[0]:,}",
    )


def fairness_mark(route: str, operation: str) -> Mark:
    small, bulk = in_new_process(small_beside_bulk, route, operation)
    return Mark(
        f"{route}: p99 of a small {operation}, of the bulk one's time",
        100 * small / bulk,
        "%",
        10,
        detail=f"{small * 1e3:.2f} of {bulk * 1e3:.0f} ms",
    )


def all_marks(cases: list[str], routes: list[str], repeats: int) -> Iterator[Mark]:
    for case in cases:
        for route in routes:
            if case == "fairness":
                yield from (fairness_mark(route, operation) for operation in ("read", "write"))
            elif route in WORKLOADS[case][2]:
                yield growth_mark(case, route, repeats)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = [*WORKLOADS, "fairness"]
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--routes", nargs="+", choices=list(ROUTES), default=list(ROUTES))
    parser.add_argument("--repeats", type=int, choices=range(1, 10), default=3)
    args = parser.parse_args()
    missed = print_marks(all_marks(args.cases, args.routes, args.repeats))
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
