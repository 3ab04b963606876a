"""Measures kvferry beside NIXL, Mooncake and the machine's limits. Run it with benchmarks/ on
PYTHONPATH. Each part replaces its own entry in the results file and keeps the others."""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path

from speed import measure, report
from speed.parts import COMPARISONS, PARTS
from speed.player import ROOT
from speed.results import BenchError, Part, load, save


def measure_part(name: str, args: argparse.Namespace) -> Part:
    setup = measure.Setup(args.rounds, args.shrink, args.nixl, args.mooncake, args.programs)
    if name not in COMPARISONS:
        return measure.posting(setup) if name == "posting" else measure.costs(setup)
    comparison = COMPARISONS[name]
    kept = {key: each for key, each in comparison.contenders.items() if key not in args.without}
    return measure.compare(replace(comparison, contenders=kept), setup)


def run_measure(args: argparse.Namespace) -> int:
    results = load(args.results) if args.results.exists() else {}
    for name in args.only:
        start = time.monotonic()
        results[name] = measure_part(name, args)
        save(results, args.results)
        print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    return 0


def run_report(args: argparse.Namespace) -> int:
    return 1 if report.print_all(load(args.results)) else 0


def run_plot(args: argparse.Namespace) -> int:
    from speed import plots  # Only this needs matplotlib.

    plots.draw(load(args.results), args.images)
    return 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m speed", description=__doc__)
    commands = parser.add_subparsers(required=True)
    measuring = commands.add_parser("measure", help="measure, and store the results")
    reporting = commands.add_parser("report", help="print the results; fails if a mark is missed")
    plotting = commands.add_parser("plot", help="draw the results")
    for command, run in ((measuring, run_measure), (reporting, run_report), (plotting, run_plot)):
        command.set_defaults(run=run)
        command.add_argument("--results", type=Path, default=ROOT / "build/bench.json")
    plotting.add_argument("--images", type=Path, default=ROOT / "docs/images")

    add, usual = measuring.add_argument, measure.Setup()
    contenders = sorted({name for each in COMPARISONS.values() for name in each.contenders})
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to measure")
    add("--without", nargs="+", choices=contenders, default=[], help="contenders to leave out")
    add("--rounds", type=int, choices=range(1, 100), default=usual.rounds, metavar="N")
    add("--shrink", type=int, choices=(1, 4, 16), default=1, help="divides the sizes, for a trial")
    add("--nixl", default=usual.nixl, metavar="PYTHON", help="one that has NIXL")
    add("--mooncake", default=usual.mooncake, metavar="PYTHON", help="one that has Mooncake")
    add("--programs", type=Path, default=usual.programs, help="the folder of limits and posting")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    try:
        return int(args.run(args))
    except BenchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
