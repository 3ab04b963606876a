"""Draws the results."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.fabric.cases import CASES
from benchmarks.fabric.engines import ENGINES
from benchmarks.fabric.suite import first_token_medians
from benchmarks.fabric.transfers import Cell, cells_of
from benchmarks.runner.plots import INK
from benchmarks.runner.results import Results, Samples

COLOURS = {
    "nixl": "#d1603d",
    "ucx": "#b07aa1",
    "tcp": "#c9a227",
    "swift": "#2f81d6",
    "timely": "#58b5c9",
    "eqds": "#3a9d5d",
    "xdp": "#6b5fc7",
}


def _panels(cells: list[Cell], height: float) -> tuple[Any, list[tuple[Any, list[Cell]]]]:
    """One panel for each operation, with its cells."""
    operations = sorted({cell.operation for cell in cells})
    figure = Figure(figsize=(8, height), layout="constrained")
    row = figure.subplots(1, len(operations), sharex=True, sharey=True, squeeze=False)[0]
    panels = []
    for axes, operation in zip(row, operations, strict=True):
        axes.set_title(operation)
        panels.append((axes, [cell for cell in cells if cell.operation == operation]))
    return figure, panels


def _add_legend(figure: Any, handles: dict[str, Any]) -> None:
    names = [name for name in ENGINES if name in handles]
    figure.legend(
        [handles[name] for name in names],
        [ENGINES[name].label for name in names],
        loc="outside lower center",
        ncols=len(names) if len(names) <= 5 else 3,
        columnspacing=1,
        handlelength=1,
    )


def _throughput(cells: list[Cell]) -> Any:
    cases = list(dict.fromkeys(cell.case for cell in cells))
    names = [name for name in ENGINES if any(cell.engine == name for cell in cells)]
    figure, panels = _panels(cells, 1.3 + len(cases) * (0.12 * len(names) + 0.15))
    thickness, handles = 0.8 / len(names), {}
    for axes, shown in panels:
        for cell in shown:
            place = cases.index(cell.case) - 0.4 + (names.index(cell.engine) + 0.5) * thickness
            colour = COLOURS[cell.engine]
            bar = axes.barh(place, 100 * cell.share, 0.9 * thickness, color=colour)
            handles[cell.engine] = bar
            text, ink = (cell.stalled, colour) if cell.stalled else (f"{cell.mbit:.0f}", INK)
            axes.bar_label(bar, [text], color=ink, size=8, padding=2)
        axes.set(xlim=(0, 108), ylim=(len(cases) - 0.5, -0.5))
        axes.set_xlabel("% of the ceiling; labels in Mbit/s")
        labels = [f"{case.label}\n{case.ceiling_mbit:.0f} Mbit/s" for case in cases]
        axes.set_yticks(range(len(cases)), labels)
    _add_legend(figure, handles)
    return figure


def _incast(cells: list[Cell]) -> Any:
    figure, panels = _panels(cells, 3.2)
    handles, ideal_ms = {}, 1e3 * cells[0].case.ideal_s
    for axes, shown in panels:
        for cell in shown:
            times = 1e3 * np.sort(cell.seconds)
            slower = 100 * np.arange(len(times), 0, -1) / len(times)
            (handles[cell.engine],) = axes.plot(times, slower, color=COLOURS[cell.engine])
        axes.axvline(ideal_ms, color=INK, linestyle=":", linewidth=1)
        axes.set(xscale="log", yscale="log", xlabel=f"ms for a round; the ideal is {ideal_ms:.1f}")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    panels[0][0].set_ylabel("% of rounds at least this slow")
    _add_legend(figure, handles)
    return figure


def _first_token(samples: Samples) -> Any:
    title, medians = first_token_medians(samples)
    figure = Figure(figsize=(8, 1.1 + 0.35 * len(medians)), layout="constrained")
    axes = figure.subplots()
    for name, got in medians.items():
        total, transfer = got["total ms"], got["transfer ms"]
        label, compute = ENGINES[name].label, total - transfer
        axes.barh(label, compute, color=INK, alpha=0.5)
        bar = axes.barh(label, transfer, left=compute, color=COLOURS[name])
        axes.bar_label(bar, [f"{total:.0f}"], padding=3)
    axes.invert_yaxis()
    axes.use_sticky_edges = False
    axes.margins(x=0.08)
    axes.set_xlim(left=0)
    axes.set_title(title)
    axes.set_xlabel("ms to the first token: computing in grey, the transfer in colour")
    return figure


def figures(results: Results) -> Iterator[tuple[str, Any]]:
    cells = {name: cells_of(name, results[name]) for name in CASES if name in results}
    if incast := cells.pop("incast", None):
        yield "fabric-incast", _incast(incast)
    if others := [cell for each in cells.values() for cell in each]:
        yield "fabric-throughput", _throughput(others)
    if "first-token" in results:
        yield "fabric-first-token", _first_token(results["first-token"])
