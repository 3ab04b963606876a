"""The parts of the speed suite."""

import argparse
from collections.abc import Iterator
from functools import partial

from benchmarks.runner.process import ROOT, Figures, Launch, Program, isolation
from benchmarks.runner.report import rounded
from benchmarks.runner.results import Samples
from benchmarks.runner.routes import ROUTES
from benchmarks.runner.suite import Options, Part, Suite, Table
from benchmarks.runner.worker import run_in_worker
from benchmarks.speed import costs, preparing
from benchmarks.speed.comparisons import COMPARISONS
from benchmarks.speed.engines import ON_HOST, OVER_TCP
from benchmarks.speed.targets import comparison_targets, cost_targets, posting_targets

COST_ROUTES = ("ucx-host", "ucx-tcp", "tcp")


def _launch(route: str) -> Launch:
    return Launch(ROUTES[route].environment, isolation())


def measure_posting(options: Options, samples: Samples) -> None:
    def take_turn(route: str, program: str) -> Figures:
        backend = ROUTES[route].backend
        return Program(options.programs / program, backend, launch=_launch(route)).run()

    samples.take_turns(COST_ROUTES, ["posting"], take_turn, options.rounds)


def posting_tables(samples: Samples) -> Iterator[Table]:
    table = [["A post, ns", "One thread", "Two threads, two peers", "The same, an agent each"]]
    for route in samples.values:
        got = samples.medians(route, "posting")
        figures = got["one thread"], got["two threads"], got["two agents"]
        table.append([route, *map(rounded, figures)])
    yield table


def measure_costs(options: Options, samples: Samples) -> None:
    def prepare(library: str, _: str) -> Figures:
        python, launch = options.python(ON_HOST[library]), Launch(prefix=isolation())
        return run_in_worker(preparing.measure, library, python=python, launch=launch)

    def run(route: str, case: str) -> Figures:
        function = costs.pacing if case == "pacing" else costs.footprint
        return run_in_worker(function, ROUTES[route], launch=_launch(route))

    libraries = options.chosen(dict.fromkeys(["kvferry", "nixl"]))
    samples.take_turns(libraries, ["preparing"], prepare, options.rounds)
    samples.take_turns(COST_ROUTES, ["pacing", "footprint"], run, options.rounds)


def add_options(parser: argparse.ArgumentParser) -> None:
    python = str(ROOT / "build/mooncake/bin/python")
    parser.add_argument("--mooncake", default=python, metavar="PYTHON")


SUITE = Suite(
    {
        **{
            name: Part(each.measure, each.tables, partial(comparison_targets, name))
            for name, each in COMPARISONS.items()
        },
        "posting": Part(measure_posting, posting_tables, posting_targets),
        # Each of these measurements repeats by itself.
        "costs": Part(measure_costs, targets=cost_targets, rounds=1),
    },
    list(ON_HOST | OVER_TCP),
    add_options,
    plots="benchmarks.speed.plots",
)
