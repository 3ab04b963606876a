"""Sets the results against the marks. A mark whose figures were not measured is left out."""

from collections.abc import Iterator

from marks import Mark
from speed.cases import KIB, LATENCY, MIB, SIZES, Case
from speed.parts import COMPARISONS
from speed.results import Part, Results, rounded

# By path, our contender and the rival: times faster at each standard size, and then in latency.
TIMES_FASTER = {
    ("host", "kvferry", "nixl"): (50, 11, 5, 4.5, 3.5, 6),
    ("tcp", "kvferry", "nixl"): (22, 6.5, 3.3, 2.4, 2.4, 2),
    ("host", "kvferry", "nixl-best"): (6, 1.7, 1.05, 1.05, 1.05, 1.3),
    ("tcp", "kvferry-tcp", "nixl-best"): (15, 5, 1.3, 1, 1, 1.6),
}
# By path, the contender that is held to the limit and to the CPU time of NIXL at its best.
FASTEST = {"host": "kvferry", "tcp": "kvferry-tcp"}
LEAST_OF_LIMIT, LIMIT_FROM_BYTES = 0.75, 4 * KIB
MOST_TAIL = 5
# Two threads share the cores' caches, and on some machines a core, even when they share no lock.
MOST_CONTENTION = 1.5

Group = tuple[str, list[Mark]]


def _against(
    part: Part, case: Case, ours: str, rival: str, figure: str, limit: float, at_least: bool = True
) -> Iterator[Mark]:
    our, their = (part.figures(name, case.name).get(figure) for name in (ours, rival))
    if our is None or their is None:
        return
    ratio = their / our if case == LATENCY else our / their
    detail = f"{rounded(our)} against {rounded(their)} {figure}"
    yield Mark(case.name, ratio, "x", limit, at_least, detail)


def _times_faster(part: Part, case: Case, row: tuple[str, str, str]) -> Iterator[Mark]:
    *by_size, in_latency = TIMES_FASTER[row]
    _, ours, rival = row
    if case == LATENCY:
        return _against(part, case, ours, rival, "median us", in_latency)
    # Any other shape has the mark of the next larger size.
    size = next(i for i, each in enumerate(SIZES) if each.mean_length >= case.shape.mean_length)
    return _against(part, case, ours, rival, "GB/s", by_size[size])


def _comparison_groups(name: str, part: Part) -> Iterator[Group]:
    comparison, path = COMPARISONS[name], name.removesuffix("-shapes")
    cases, contenders = comparison.cases, comparison.contenders

    def title(ours: str, claim: str) -> str:
        return f"{comparison.title}: {contenders[ours].label}: {claim}"

    for row in TIMES_FASTER:
        if row[0] == path and row[2] in contenders:
            marks = [mark for case in cases for mark in _times_faster(part, case, row)]
            yield title(row[1], f"times faster than {contenders[row[2]].label}"), marks
    if name != path:
        return

    def against(
        rival: str, figure: str, limit: float, ours: str, least_bytes: int = 0
    ) -> list[Mark]:
        return [
            mark
            for case in cases
            if case.shape.mean_length >= least_bytes
            for mark in _against(part, case, ours, rival, figure, limit, figure == "GB/s")
        ]

    yield (
        title(FASTEST[path], "share of the limit"),
        against("limit", "GB/s", LEAST_OF_LIMIT, FASTEST[path], LIMIT_FROM_BYTES),
    )
    yield (
        title(FASTEST[path], "CPU time, of that of NIXL at its best"),
        against("nixl-best", "CPU ms/GB", 1, FASTEST[path]),
    )
    for ours in (name for name, each in contenders.items() if each.library == "kvferry"):
        yield title(ours, "times faster than Mooncake"), against("mooncake", "GB/s", 1, ours)
        if got := part.figures(ours, LATENCY.name):
            p99, median = got["p99 us"], got["median us"]
            detail = f"{p99:.1f} against {median:.1f} us"
            tail = Mark(LATENCY.name, p99 / median, "x", MOST_TAIL, detail=detail)
            yield title(ours, "p99, of the median"), [tail]


def _posting_marks(part: Part) -> Iterator[Mark]:
    for route in part.samples:
        got = part.figures(route, "posting")
        alone, together = got["one thread"], got["two threads"]
        detail = (
            f"{together:.0f} against {alone:.0f} ns; {got['two agents']:.0f} with an agent each"
        )
        yield Mark(route, together / alone, "x", MOST_CONTENTION, detail=detail)


def _pacing_marks(route: str, got: dict[str, float]) -> Iterator[Mark]:
    post, transfer = got["post_s"], got["transfer_s"]
    name = f"{route}: posting 65,536 blocks, of their transfer"
    detail = f"{post * 1e6:.0f} us of {transfer * 1e3:.1f} ms"
    yield Mark(name, 100 * post / transfer, "%", 2, detail=detail)
    for clock in ("request", "wall"):
        lazy, tight = got[f"lazy_{clock}_GBps"], got[f"tight_{clock}_GBps"]
        name = f"{route}: polling every 20 ms, of tight ({clock} clock)"
        detail = f"{lazy:.2f} against {tight:.2f} GB/s"
        # "The same" leaves room for noise, and on the wall clock for noticing the end late.
        yield Mark(name, 100 * lazy / tight, "%", 90, at_least=True, detail=detail)


def _footprint_marks(route: str, got: dict[str, float]) -> Iterator[Mark]:
    yield Mark(f"{route}: idle alone, of a core", 100 * got["idle_alone"], "%", 0.5)
    for side in ("initiator", "target"):
        yield Mark(f"{route}: idle {side}, of a core", 100 * got[f"idle_{side}"], "%", 0.5)
        yield Mark(f"{route}: memory of the {side}", got[f"bytes_{side}"] / MIB, "MiB", 32)


def cost_marks(part: Part) -> Iterator[Mark]:
    ours, theirs = (part.figures(name, "preparing") for name in ("kvferry", "nixl"))
    yield Mark("a million descriptors: memory kept", ours["bytes"] / MIB, "MiB", 1)
    name = "a million descriptors: prepared faster than by NIXL"
    detail = f"{ours['seconds'] * 1e3:.2f} against {theirs['seconds'] * 1e3:.1f} ms"
    yield Mark(name, theirs["seconds"] / ours["seconds"], "x", 10, at_least=True, detail=detail)
    for route, programs in part.samples.items():
        if "pacing" in programs:
            yield from _pacing_marks(route, part.figures(route, "pacing"))
            yield from _footprint_marks(route, part.figures(route, "footprint"))


def judge(results: Results) -> list[Group]:
    groups: list[Group] = []
    for name in COMPARISONS:
        if name in results:
            groups += _comparison_groups(name, results[name])
    if "posting" in results:
        marks = list(_posting_marks(results["posting"]))
        groups.append(("A post beside another thread's, of one alone", marks))
    if "costs" in results:
        groups.append(("Costs", list(cost_marks(results["costs"]))))
    return [(title, marks) for title, marks in groups if marks]
