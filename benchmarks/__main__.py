"""Measures a suite, saves its results, and prints them. Fails if a target is missed."""

import argparse
import importlib
import sys
import time
from pathlib import Path

from benchmarks.runner import machine, report, results
from benchmarks.runner.process import ROOT, BenchError
from benchmarks.runner.suite import Options, Suite, positive

SUITES = ("speed", "spray", "libfabric", "storage", "scale", "fabric", "gpu")


def parse_arguments() -> tuple[Suite, Options]:
    """Imports only the chosen suite, since each needs other packages."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="suite", metavar="SUITE", required=True)
    for name in SUITES:
        summary = importlib.import_module(f"benchmarks.{name}").__doc__
        commands.add_parser(name, help=summary, description=summary)
    name = parser.parse_args(sys.argv[1:2]).suite
    suite: Suite = importlib.import_module(f"benchmarks.{name}.suite").SUITE

    add = commands.choices[name].add_argument
    add("--parts", nargs="+", choices=list(suite.parts), default=list(suite.parts))
    if suite.engines:
        add("--engines", nargs="+", choices=suite.engines, help="measure only these")
    add("--rounds", type=positive, metavar="N", help="by default, each part's own number")
    add("--shrink", type=int, choices=(1, 4, 16), default=1, help="divide the sizes, for a trial")
    add("--results", type=Path, default=ROOT / f"build/bench/{name}.json", metavar="FILE")
    add("--saved", action="store_true", help="measure nothing, and report the saved results")
    if suite.plots:
        add("--plot", type=Path, metavar="FOLDER", help="draw the results as SVG files")
    add("--programs", type=Path, default=ROOT / "build/release/benchmarks", metavar="FOLDER")
    add("--nixl", default=str(ROOT / "build/nixl/bin/python"), metavar="PYTHON")
    suite.add_options(commands.choices[name])
    return suite, parser.parse_args(namespace=Options())


def measure(suite: Suite, options: Options, saved: results.Results) -> int:
    """Replaces each chosen part in `saved`, and in the file. Returns how many parts failed."""
    failures = 0
    for name in options.parts:
        part, start = suite.parts[name], time.monotonic()
        samples = results.Samples(machine.describe(), options.shrink)
        if options.shrink > 1:
            samples.trial = f"it ran at 1/{options.shrink} of its size"
        saved.pop(name, None)
        try:
            part.measure(options.with_default_rounds(part.rounds), samples)
        except BenchError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            failures += 1
        else:
            saved[name] = samples
            print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
        results.save(saved, options.results)
    return failures


def run(suite: Suite, options: Options) -> int:
    saved = results.load(options.results) if options.saved or options.results.exists() else {}
    failures = 0 if options.saved else measure(suite, options, saved)
    missed = report.print_report({name: suite.parts[name] for name in options.parts}, saved)
    if suite.plots and options.plot:
        from benchmarks.runner import plots  # Only plots need matplotlib.

        plots.save_all(importlib.import_module(suite.plots).figures(saved), options.plot)
    return 1 if failures or missed else 0


def main() -> int | str:
    try:
        return run(*parse_arguments())
    except BenchError as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())
