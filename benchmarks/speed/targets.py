"""The targets of the speed suite. One whose figures were not measured is left out."""

from collections.abc import Iterator

from benchmarks.runner.process import Figures
from benchmarks.runner.report import rounded
from benchmarks.runner.results import Samples
from benchmarks.runner.suite import KIB, MIB
from benchmarks.runner.targets import Target
from benchmarks.speed.cases import LATENCY, SIZES, Case
from benchmarks.speed.comparisons import COMPARISONS, medians

# By path, our engine and the other: times faster at each standard size, and then in latency.
TIMES_FASTER = {
    ("host", "allocated", "nixl-best"): (8, 2.6, 1.4, 1.4, 1.4, 2),
    ("host", "kvferry", "nixl-best"): (5, 2, 1.1, 1.05, 1.05, 1.5),
    ("tcp", "kvferry", "nixl-best"): (25, 7, 1.4, 1.1, 1.1, 1.4),
}
# By path, the engine that is held to the limit and to the CPU time of NIXL at its best, and its
# share of that limit.
FASTEST = {"host": ("allocated", 0.85), "tcp": ("kvferry", 0.9)}
LIMIT_FROM_BYTES = 4 * KIB
# Two threads share the cores' caches, and on some machines a core, even when they share no lock.
MAX_CONTENTION = 1.5


def _times_faster(case: Case, by_size_then_latency: tuple[float, ...]) -> float:
    if case == LATENCY:
        return by_size_then_latency[-1]
    # Any other shape has the target of the next larger size.
    size = next(i for i, each in enumerate(SIZES) if each.mean_length >= case.shape.mean_length)
    return by_size_then_latency[size]


def comparison_targets(name: str, samples: Samples) -> Iterator[Target]:
    comparison, path = COMPARISONS[name], name.removesuffix("-shapes")
    engines = comparison.engines

    def group(ours: str, claim: str) -> str:
        return f"{comparison.title}: {engines[ours].label}: {claim}"

    def ratio(
        case: Case, ours: str, other: str, figure: str, limit: float, claim: str
    ) -> Iterator[Target]:
        our, their = (medians(samples, each, case.name).get(figure) for each in (ours, other))
        if our is not None and their is not None:
            value = their / our if case == LATENCY else our / their
            detail = f"{rounded(our)} against {rounded(their)} {figure}"
            at_least = figure != "CPU ms/GB"
            yield Target(case.name, value, "x", limit, at_least, detail, group(ours, claim))

    for case in comparison.cases:
        figure = "median us" if case == LATENCY else "GB/s"
        for (on_path, ours, other), limits in TIMES_FASTER.items():
            if on_path == path and other in engines:
                claim = f"times faster than {engines[other].label}"
                yield from ratio(case, ours, other, figure, _times_faster(case, limits), claim)
    if name != path:
        return

    for case in comparison.cases:
        ours, share = FASTEST[path]
        if case.shape.mean_length >= LIMIT_FROM_BYTES:
            yield from ratio(case, ours, "limit", "GB/s", share, "share of the limit")
        claim = "CPU time, of that of NIXL at its best"
        yield from ratio(case, ours, "nixl-best", "CPU ms/GB", 1, claim)
    for ours in (key for key, engine in engines.items() if engine.library == "kvferry"):
        for case in comparison.cases:
            yield from ratio(case, ours, "mooncake", "GB/s", 1, "times faster than Mooncake")
        yield from ratio(LATENCY, ours, "nixl-best", "p99 us", 1, "p99, times shorter than NIXL's")


def posting_targets(samples: Samples) -> Iterator[Target]:
    for route in samples.values:
        got = samples.medians(route, "posting")
        alone, together = got["one thread"], got["two threads"]
        name = f"{route}: beside another thread's, of one alone"
        yield Target(name, together / alone, "x", MAX_CONTENTION)


def _pacing_targets(route: str, got: Figures) -> Iterator[Target]:
    post, transfer = got["post_s"], got["transfer_s"]
    name = f"{route}: posting 65,536 blocks, of their transfer"
    detail = f"{post * 1e6:.0f} us of {transfer * 1e3:.1f} ms"
    yield Target(name, 100 * post / transfer, "%", 2, detail=detail)
    for clock in ("request", "wall"):
        lazy, tight = got[f"lazy_{clock}_GBps"], got[f"tight_{clock}_GBps"]
        name = f"{route}: polling every 20 ms, of tight ({clock} clock)"
        detail = f"{lazy:.2f} against {tight:.2f} GB/s"
        # The 10% leave room for noise, and on the wall clock for noticing the end late.
        yield Target(name, 100 * lazy / tight, "%", 90, at_least=True, detail=detail)


def _footprint_targets(route: str, got: Figures) -> Iterator[Target]:
    yield Target(f"{route}: idle alone, of a core", 100 * got["idle_alone"], "%", 0.5)
    for side in ("initiator", "target"):
        yield Target(f"{route}: idle {side}, of a core", 100 * got[f"idle_{side}"], "%", 0.5)
        yield Target(f"{route}: memory of the {side}", got[f"bytes_{side}"] / MIB, "MiB", 32)


def cost_targets(samples: Samples) -> Iterator[Target]:
    ours, theirs = (samples.medians(name, "preparing") for name in ("kvferry", "nixl"))
    if ours:
        yield Target("a million descriptors: memory kept", ours["bytes"] / MIB, "MiB", 1)
    if ours and theirs:
        name = "a million descriptors: prepared faster than by NIXL"
        detail = f"{ours['seconds'] * 1e3:.2f} against {theirs['seconds'] * 1e3:.1f} ms"
        yield Target(name, theirs["seconds"] / ours["seconds"], "x", 10, True, detail)
    for route, cases in samples.values.items():
        if "pacing" in cases:
            yield from _pacing_targets(route, samples.medians(route, "pacing"))
            yield from _footprint_targets(route, samples.medians(route, "footprint"))
