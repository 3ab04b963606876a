"""Draws bandwidth by block size, on one host and over TCP."""

from collections.abc import Iterator
from typing import Any

from matplotlib.figure import Figure

from benchmarks.runner.plots import INK
from benchmarks.runner.process import BenchError
from benchmarks.runner.results import Results
from benchmarks.speed.cases import SIZES, Case
from benchmarks.speed.comparisons import COMPARISONS, medians

_OURS = {"linewidth": 2.5, "marker": "o", "markersize": 4, "zorder": 3}
LINES: dict[str, dict[str, Any]] = {
    "allocated": {"label": "kvferry, allocated memory", "color": "#14477d", **_OURS},
    "kvferry": {"label": "kvferry", "color": "#2f81d6", **_OURS},
    "kvferry-tcp": {"label": "kvferry, TCP backend", "color": "#3a9d5d", **_OURS},
    "nixl": {"label": "NIXL, defaults", "color": "#d1603d"},
    "nixl-best": {"label": "NIXL at its best", "color": "#d1603d", "linestyle": "--"},
    "mooncake": {"label": "Mooncake", "color": "#b07aa1"},
    "limit": {"label": "Limit: a bare copy or socket", "color": INK, "linestyle": ":"},
}


def _bandwidth(results: Results, paths: list[str], operation: str) -> Any:
    figure, handles = Figure(figsize=(8, 3.6), layout="constrained"), {}
    cases, labels = [Case(operation, size).name for size in SIZES], [size.label for size in SIZES]
    for axes, path in zip(figure.subplots(1, len(paths), squeeze=False)[0], paths, strict=True):
        for name, line in LINES.items():
            if name in results[path].values:
                speeds = [medians(results[path], name, case)["GB/s"] for case in cases]
                (handles[name],) = axes.plot(labels, speeds, **line)
        title = f"{COMPARISONS[path].title}: {operation} of scattered blocks"
        axes.set(title=title, ylabel="GB/s", ylim=(0, None))
    shown = [handles[name] for name in LINES if name in handles]
    figure.legend(handles=shown, loc="outside lower center", ncols=3)
    return figure


def figures(results: Results) -> Iterator[tuple[str, Any]]:
    paths: list[str] = [path for path in ("host", "tcp") if path in results]
    if not paths:
        raise BenchError("there is nothing to draw; measure host or tcp first")
    yield "speed", _bandwidth(results, paths, "READ")
    yield "speed-write", _bandwidth(results, paths, "WRITE")
