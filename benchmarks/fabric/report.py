"""Prints each figure beside its ceiling, and SPRAY's beside their marks."""

import math
import statistics
from collections.abc import Iterator

from fabric.cases import CASES
from fabric.contenders import CONTENDERS
from fabric.results import Cell, FirstToken, Results
from marks import Mark, print_marks

# Timely reacts to the delay's slope alone, and is held to lower marks.
TIMELY_SHARE = 0.85
MOST_TAIL = {"swift": 1.3, "eqds": 1.3, "timely": 2}
MOST_INCAST_DROPPED = 0.01
MOST_FIRST_TOKEN = 0.9
INDENT = "    "


def _figures(cell: Cell) -> str:
    case = CASES[cell.case]
    if cell.stalls:
        return f"stalled for {case.patience_s:g} s in {cell.stalls} of {len(cell.seconds)} repeats"
    if case.least_share:
        speed = f"{cell.mbit:4.0f} of {case.ceiling_mbit:4.0f} Mbit/s ({cell.share:.1%})"
    else:
        median, tail = (1e3 * cell.percentile_s(percent) for percent in (50, 99))
        speed = f"median {median:.1f}, p99 {tail:.1f}, ideal {1e3 * case.ideal_s:.1f} ms"
    resent = "" if cell.resent is None else f", resent {cell.resent:.2%}"
    skew_ms = 1e3 * statistics.median(cell.skews_s or [0])
    skew = f", starts within {skew_ms:.1f} ms" if skew_ms else ""
    return (
        f"{speed}, slowest of {len(cell.rounds)} {1e3 * max(cell.rounds):.0f} ms, "
        f"wire {cell.wire_over_payload:.3f}x, queues dropped {cell.dropped:.2%}{resent}{skew}"
    )


def _marks(cell: Cell, nixl: Cell | None) -> Iterator[Mark]:
    case, is_timely = CASES[cell.case], cell.contender == "timely"
    scale = TIMELY_SHARE if is_timely else 1
    if case.least_share:
        least = round(100 * case.least_share * scale, 1)
        yield Mark("throughput, of the ceiling", 100 * cell.share, "%", least, at_least=True)
    else:
        tail = cell.percentile_s(99) / case.ideal_s
        yield Mark("p99, of the ideal", tail, "x", MOST_TAIL[cell.contender])
    if case.least_times_nixl and nixl and nixl.mbit:
        least = case.least_times_nixl * scale
        yield Mark("throughput, of NIXL's", cell.mbit / nixl.mbit, "x", least, at_least=True)
    if is_timely:
        return
    if not case.least_share:
        yield Mark("packets dropped", 100 * cell.dropped, "%", 100 * MOST_INCAST_DROPPED)
    if case.most_slowest:
        slowest = cell.percentile_s(100) / case.ideal_s
        yield Mark("slowest request, of the ideal", slowest, "x", case.most_slowest)
    if case.most_resent:
        resent = math.nan if cell.resent is None else cell.resent
        detail = "the telemetry has no such counter" if cell.resent is None else ""
        yield Mark("bytes resent", 100 * resent, "%", 100 * case.most_resent, detail=detail)


def print_cell(cell: Cell, results: Results) -> int:
    """Returns how many marks it missed."""
    print(f"{cell.case:<12}{cell.operation:<6}{cell.contender:<7}{_figures(cell)}", flush=True)
    if CONTENDERS[cell.contender].backend != "SPRAY":
        return 0
    nixl = results.find(cell.case, cell.operation, "nixl")
    if CASES[cell.case].least_times_nixl and not (nixl and nixl.mbit):
        print("    skip the comparison with NIXL, which has no figure in these results")
    return print_marks(_marks(cell, nixl), INDENT)


def print_first_token(run: FirstToken) -> int:
    """Returns how many marks it missed."""
    print(
        f"first token: {run.model}, {run.prompt_tokens} tokens, {run.cache_bytes / 2**20:.1f} MiB"
    )
    medians = {name: statistics.median(times) for name, times in run.total.items()}
    for name, total in medians.items():
        transfer = statistics.median(run.transfer[name])
        print(f"{name:<7}{1e3 * total:6.0f} ms, of which the transfer takes {1e3 * transfer:.0f}")
    marks = [
        Mark(f"{name}, of {rival}'s time", medians[name] / medians[rival], "x", MOST_FIRST_TOKEN)
        for name in medians
        for rival in medians
        if (CONTENDERS[name].backend, CONTENDERS[rival].backend) == ("SPRAY", "UCX")
    ]
    return print_marks(marks, INDENT)


def print_all(results: Results) -> int:
    """Returns how many marks were missed."""
    cases, contenders = list(CASES), list(CONTENDERS)
    cells = sorted(
        results.cells.values(),
        key=lambda cell: (cases.index(cell.case), cell.operation, contenders.index(cell.contender)),
    )
    missed = sum(print_cell(cell, results) for cell in cells)
    return missed + (print_first_token(results.first_token) if results.first_token else 0)
