"""Engines that take turns at the same requests, and the tables of their figures."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

from benchmarks.runner.process import Figures, Launch, Program, isolation
from benchmarks.runner.report import rounded
from benchmarks.runner.results import Samples
from benchmarks.runner.suite import OPERATIONS, Options, Table
from benchmarks.runner.worker import Worker
from benchmarks.speed.cases import (
    LATENCY,
    OTHER_SHAPES,
    POOL_BYTES,
    SIZES,
    STANDARD_CASES,
    Case,
    Shape,
    in_both_directions,
)
from benchmarks.speed.engines import ON_HOST, OVER_TCP, SpeedEngine
from benchmarks.speed.transfers import Initiator


def medians(samples: Samples, engine: str, case: str) -> Figures:
    """A limit is measured by several methods, and its speed is that of the best."""
    figures = samples.medians(engine, case)
    if methods := [value for name, value in figures.items() if name.startswith("GB/s ")]:
        figures["GB/s"] = max(methods)
    return figures


def _start(engine: SpeedEngine, options: Options) -> Program | Worker:
    launch = Launch(engine.environment, isolation(), suspendable=True)
    pool_bytes = POOL_BYTES // options.shrink
    if engine.library == "baseline":
        return Program(options.programs / engine.program, engine.backend, pool_bytes, launch=launch)
    python = options.python(engine)
    return Worker(engine.label, Initiator, engine, pool_bytes, python=python, launch=launch)


@dataclass(frozen=True)
class Comparison:
    title: str
    engines: dict[str, SpeedEngine]
    shapes: tuple[Shape, ...] = SIZES
    cases: tuple[Case, ...] = STANDARD_CASES

    def _choose_engines(self, options: Options, notes: list[str]) -> dict[str, SpeedEngine]:
        engines = options.chosen(self.engines)
        if not isolation():
            notes.append("No network namespace could be made, so this used the host's loopback.")
            engines.pop("mooncake", None)  # It would listen on every interface.
        for name, engine in self.engines.items():
            if name not in engines:
                notes.append(f"Not measured, and so not judged: {engine.label}.")
            elif engine.max_blocks < max(shape.blocks for shape in self.shapes):
                notes.append(f"{engine.label} gets at most {engine.max_blocks:,} blocks at once.")
        return engines

    def measure(self, options: Options, samples: Samples) -> None:
        engines = self._choose_engines(options, samples.notes)
        cases = {case.name: case for case in self.cases}
        processes: dict[str, Program | Worker] = {}

        def take_turn(name: str, case_name: str) -> Figures:
            case, process = cases[case_name], processes[name]
            max_blocks = min(case.shape.max_blocks, engines[name].max_blocks)
            shape = replace(case.shape, max_blocks=max_blocks).shrunk(options.shrink)
            with process.running():
                if isinstance(process, Worker):
                    return dict(process.call("measure", case.operation, shape))
                return {} if case == LATENCY else process.call(f"{shape.lengths[0]} {shape.blocks}")

        with ExitStack() as stack:
            for name, engine in engines.items():
                processes[name] = _start(engine, options)
                stack.push(processes[name])
            for process in processes.values():
                with process.running():
                    if isinstance(process, Worker):
                        process.wait_until_started()
                    else:
                        process.call("")
            samples.take_turns(engines, cases, take_turn, options.rounds)

    def _by_shape(self, samples: Samples, figure: str) -> Table:
        table = [[f"{self.title}, {figure}", *(shape.label for shape in self.shapes)]]
        for operation in OPERATIONS:
            cases = [Case(operation, shape).name for shape in self.shapes]
            for name, engine in self.engines.items():
                values = [medians(samples, name, case).get(figure) for case in cases]
                if any(values):
                    table.append([f"{operation}, {engine.label}", *map(rounded, values)])
        return table

    def _latency(self, samples: Samples) -> Table:
        table = [[f"{self.title}, one 4 KiB READ, µs", "Median", "p99"]]
        for name, engine in self.engines.items():
            if got := samples.medians(name, LATENCY.name):
                table.append([engine.label, rounded(got["median us"]), rounded(got["p99 us"])])
        return table

    def tables(self, samples: Samples) -> Iterator[Table]:
        yield self._by_shape(samples, "GB/s")
        if LATENCY in self.cases:
            yield self._latency(samples)
            yield self._by_shape(samples, "CPU ms/GB")


def _other_shapes(title: str, engines: dict[str, SpeedEngine]) -> Comparison:
    chosen = {
        name: each
        for name, each in engines.items()
        if each.library == "kvferry" or name == "nixl-best"
    }
    return Comparison(title, chosen, OTHER_SHAPES, in_both_directions(OTHER_SHAPES))


COMPARISONS = {
    "host": Comparison("One host", ON_HOST),
    "tcp": Comparison("TCP", OVER_TCP),
    "host-shapes": _other_shapes("One host, other shapes", ON_HOST),
    "tcp-shapes": _other_shapes("TCP, other shapes", OVER_TCP),
}
