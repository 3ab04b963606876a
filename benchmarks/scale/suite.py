"""The parts of the scale suite. Times are compared only with others from the same run."""

from collections.abc import Iterator
from functools import partial

from benchmarks.runner.process import Figures
from benchmarks.runner.results import Samples
from benchmarks.runner.suite import OPERATIONS, Options, Part, Suite
from benchmarks.runner.targets import Target
from benchmarks.scale.fairness import small_beside_bulk
from benchmarks.scale.growth import WORKLOADS
from benchmarks.scale.hosts import ALL_ROUTES, in_new_process

# Ten times the data no longer fits the same cache, and trees get deeper. Work that grew with the
# square of the size would give ten.
MAX_GROWTH = 2
BULK_BYTES = 1 << 30
MAX_PERCENT_OF_BULK = 10


def measure_growth(name: str, options: Options, samples: Samples) -> None:
    workload, largest, routes = WORKLOADS[name]
    largest //= options.shrink

    def take_turn(route: str, case: str) -> Figures:
        size = largest if case == "whole" else largest // 10
        return {"size": size, "seconds": in_new_process(workload, route, size).seconds}

    chosen = options.chosen(dict.fromkeys(routes))
    samples.take_turns(chosen, ["tenth", "whole"], take_turn, options.rounds)


def growth_targets(name: str, samples: Samples) -> Iterator[Target]:
    """By the fastest round of each size, which other work on the machine disturbed least."""
    for route, cases in samples.values.items():
        few, many = (cases[case]["size"][0] for case in ("tenth", "whole"))
        short, long = (min(cases[case]["seconds"]) for case in ("tenth", "whole"))
        detail = f"{long * 1e3:.1f} ms, and {short * 1e3:.1f} ms for {few:,}"
        title = f"{route}: time for each of {many:,} {name}"
        yield Target(title, (long / many) / (short / few), "x", MAX_GROWTH, detail=detail)


def measure_fairness(options: Options, samples: Samples) -> None:
    def take_turn(route: str, operation: str) -> Figures:
        arguments = route, operation.lower(), BULK_BYTES // options.shrink
        small, bulk = in_new_process(small_beside_bulk, *arguments)
        return {"small p99 ms": small * 1e3, "bulk ms": bulk * 1e3}

    routes = options.chosen(dict.fromkeys(ALL_ROUTES))
    samples.take_turns(routes, OPERATIONS, take_turn, options.rounds)


def fairness_targets(samples: Samples) -> Iterator[Target]:
    for route in samples.values:
        for operation in OPERATIONS:
            got = samples.medians(route, operation)
            small, bulk = got["small p99 ms"], got["bulk ms"]
            name = f"{route}: p99 of a small {operation}, of the bulk one's time"
            detail = f"{small:.2f} of {bulk:.0f} ms"
            yield Target(name, 100 * small / bulk, "%", MAX_PERCENT_OF_BULK, detail=detail)


SUITE = Suite(
    {
        **{
            name: Part(partial(measure_growth, name), targets=partial(growth_targets, name))
            for name in WORKLOADS
        },
        "fairness": Part(measure_fairness, targets=fairness_targets, rounds=1),
    },
    ALL_ROUTES,
)
