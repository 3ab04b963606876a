"""The parts of the fabric suite: each figure beside its ceiling, and SPRAY's targets."""

import argparse
import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.fabric import links, sharing, transfers, wires
from benchmarks.fabric.cases import CASES
from benchmarks.fabric.engines import ENGINES
from benchmarks.fabric.transfers import Cell, cells_of
from benchmarks.runner.process import Figures
from benchmarks.runner.report import rounded
from benchmarks.runner.results import Samples
from benchmarks.runner.suite import OPERATIONS, Options, Part, Suite, Table, positive
from benchmarks.runner.targets import Target

# Timely reacts to the delay's slope alone, and has lower targets.
TIMELY_SHARE = 0.85
XDP_PERCENT = dict.fromkeys(["pair", "dead-before", "dead-during"], 85)
MAX_TAIL = {"swift": 1.3, "eqds": 1.3, "timely": 2}
MAX_INCAST_DROPPED = 0.01
MAX_FIRST_TOKEN = 0.9

COLUMNS = (
    *("Mbit/s", "Of the ceiling", "Median, ms", "p99, ms", "Slowest, ms"),
    *("Wire", "Queues dropped", "Retransmitted", "Starts within, ms"),
)


def _row(cell: Cell) -> list[str]:
    if cell.stalled:
        return [cell.stalled, *[""] * (len(COLUMNS) - 1)]
    return [
        f"{cell.mbit:.0f}",
        f"{cell.share:.1%}",
        *(rounded(1e3 * cell.percentile_s(percent)) for percent in (50, 99, 100)),
        f"{cell.wire_over_payload:.3f}",
        f"{cell.dropped:.2%}",
        "" if cell.retransmitted is None else f"{cell.retransmitted:.2%}",
        f"{1e3 * statistics.median(cell.values['skew s']):.1f}",
    ]


def transfer_tables(name: str, samples: Samples) -> Iterator[Table]:
    case = CASES[name].shrunk(samples.shrink)
    title = (
        f"{case.label}: ceiling {case.ceiling_mbit:.0f} Mbit/s, ideal {1e3 * case.ideal_s:.1f} ms"
    )
    table = [[title, *COLUMNS]]
    for cell in cells_of(name, samples):
        table.append([f"{cell.operation}, {ENGINES[cell.engine].label}", *_row(cell)])
    yield table


def _spray_targets(cell: Cell, nixl: Cell | None) -> Iterator[Target]:
    case, is_timely = cell.case, cell.engine == "timely"
    scale = TIMELY_SHARE if is_timely else 1
    if case.min_share:
        limit = round(100 * case.min_share * scale, 1)
        yield Target("throughput, of the ceiling", 100 * cell.share, "%", limit, at_least=True)
    else:
        tail = cell.percentile_s(99) / case.ideal_s
        yield Target("p99, of the ideal", tail, "x", MAX_TAIL[cell.engine])
    if case.min_times_nixl and nixl and nixl.mbit:
        limit = case.min_times_nixl * scale
        yield Target("throughput, of NIXL's", cell.mbit / nixl.mbit, "x", limit, at_least=True)
    if is_timely:
        return
    if not case.min_share:
        yield Target("packets dropped", 100 * cell.dropped, "%", 100 * MAX_INCAST_DROPPED)
    if case.max_slowest:
        slowest = cell.percentile_s(100) / case.ideal_s
        yield Target("slowest request, of the ideal", slowest, "x", case.max_slowest)
    if case.max_retransmitted:
        share, limit = cell.retransmitted, 100 * case.max_retransmitted
        detail = "the telemetry has no such counter" if share is None else ""
        percent = math.nan if share is None else 100 * share
        yield Target("bytes retransmitted", percent, "%", limit, detail=detail)


def transfer_targets(name: str, samples: Samples) -> Iterator[Target]:
    cells = cells_of(name, samples)
    nixl = {cell.operation: cell for cell in cells if cell.engine == "nixl"}
    for cell in cells:
        if cell.engine == "xdp":
            if name in XDP_PERCENT:
                label = f"{cell.operation}, xdp: throughput, of the ceiling"
                yield Target(label, 100 * cell.share, "%", XDP_PERCENT[name], at_least=True)
        elif ENGINES[cell.engine].backend == "SPRAY":
            for target in _spray_targets(cell, nixl.get(cell.operation)):
                yield replace(target, name=f"{cell.operation}, {cell.engine}: {target.name}")


def measure_first_token(options: Options, samples: Samples) -> None:
    from benchmarks.fabric import first_token  # Only this part needs torch.

    first_token.measure(options, samples)


def first_token_medians(samples: Samples) -> tuple[str, dict[str, Figures]]:
    """The one case, which names the model and the prompt, and each engine's medians in it."""
    (case,) = {case for cases in samples.values.values() for case in cases}
    return case, {name: samples.medians(name, case) for name in ENGINES if name in samples.values}


def first_token_tables(samples: Samples) -> Iterator[Table]:
    title, medians = first_token_medians(samples)
    table = [[title, "First token, ms", "Of which the transfer"]]
    for name, got in medians.items():
        table.append([ENGINES[name].label, rounded(got["total ms"]), rounded(got["transfer ms"])])
    yield table


def first_token_targets(samples: Samples) -> Iterator[Target]:
    _, medians = first_token_medians(samples)
    for ours, other in itertools.product(medians, repeat=2):
        if (ENGINES[ours].backend, ENGINES[other].backend) == ("SPRAY", "UCX"):
            ratio = medians[ours]["total ms"] / medians[other]["total ms"]
            yield Target(f"{ours}, of {other}'s time", ratio, "x", MAX_FIRST_TOKEN)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompt-tokens", type=positive, default=900)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    add("--requests", type=positive, help="in a round; by default up to 4, or 100 for incast")
    add_model_options(parser)


SUITE = Suite(
    {
        **{
            name: Part(
                partial(transfers.measure, name),
                partial(transfer_tables, name),
                partial(transfer_targets, name),
            )
            for name in CASES
        },
        "wires": Part(wires.measure, wires.tables),
        "sharing": Part(sharing.measure, sharing.tables, sharing.targets),
        "two-nics": Part(links.measure_nics, links.tables, links.nic_targets),
        "long-path": Part(links.measure_long_path, links.tables, links.long_path_targets),
        "first-token": Part(measure_first_token, first_token_tables, first_token_targets, rounds=5),
    },
    list(ENGINES),
    add_options,
    plots="benchmarks.fabric.plots",
)
