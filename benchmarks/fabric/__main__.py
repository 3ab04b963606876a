"""Measures transfers across a leaf-spine network of namespaces. Run it with benchmarks/ on
PYTHONPATH. Each measurement replaces its own entry in the results file and keeps the others."""

import argparse
import itertools
import os
import sys
from pathlib import Path

from fabric import report, transfers
from fabric.cases import CASES
from fabric.contenders import CONTENDERS
from fabric.network import FabricError
from fabric.remote import ROOT
from fabric.results import Cell, Results

OPERATIONS = ["READ", "WRITE"]

# The commands import torch and matplotlib only when they need them.


def run_transfers(args: argparse.Namespace) -> int:
    results = Results.load(args.results)
    for case, operation, name in itertools.product(args.cases, args.operations, args.contenders):
        cell = Cell(name, case, operation)
        python = args.peer if CONTENDERS[name].is_nixl else sys.executable
        try:
            transfers.measure(cell, python, args.repeats, args.requests)
        except FabricError as error:
            raise FabricError(f"{cell.key}: {error}") from None
        results.cells[cell.key] = cell
        results.save(args.results)
        report.print_cell(cell, results)
    return 0


def run_first_token(args: argparse.Namespace) -> int:
    from fabric import first_token

    results = Results.load(args.results)
    results.first_token = first_token.measure(
        args.contenders, args.peer, args.model, args.prompt_tokens, args.rounds
    )
    results.save(args.results)
    report.print_first_token(results.first_token)
    return 0


def run_demo(args: argparse.Namespace) -> int:
    from fabric import demo

    return demo.run(args.backend, args.model, args.prompt_tokens)


def measured(path: Path) -> Results:
    if not path.exists():
        raise FabricError(f"there is no {path}; run transfers or first-token first")
    return Results.load(path)


def run_plot(args: argparse.Namespace) -> int:
    from fabric import plots

    plots.draw(measured(args.results), args.images)
    return 0


def run_report(args: argparse.Namespace) -> int:
    missed = report.print_all(measured(args.results))
    print(f"marks missed: {missed}")
    return 1 if missed else 0


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_contenders(command: argparse.ArgumentParser, *default: str) -> None:
    command.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), default=default)
    peer = str(ROOT / "build/nixl/bin/python")
    command.add_argument("--peer", default=peer, metavar="PYTHON", help="one that has NIXL")


def parse_arguments() -> argparse.Namespace:
    stored = argparse.ArgumentParser(add_help=False)
    stored.add_argument("--results", type=Path, default=ROOT / "build/fabric.json")
    model = argparse.ArgumentParser(add_help=False)
    model.add_argument("--model", default="distilbert/distilgpt2")
    model.add_argument("--prompt-tokens", type=positive, default=900)
    parser = argparse.ArgumentParser(prog="python -m fabric", description=__doc__)
    add = parser.add_subparsers(required=True).add_parser

    command = add("transfers", parents=[stored], help="measure throughput and tails")
    command.set_defaults(run=run_transfers)
    add_contenders(command, "nixl", "tcp", "swift", "timely", "eqds")
    command.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    command.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    command.add_argument("--repeats", type=positive, default=3, help="each on new connections")
    command.add_argument(
        "--requests", type=positive, help="in a repeat; by default up to 4, or 100 for incast"
    )

    command = add("first-token", parents=[stored, model], help="time a real model's first token")
    command.set_defaults(run=run_first_token)
    add_contenders(command, "nixl", "ucx", "swift")
    command.add_argument("--rounds", type=positive, default=5)

    command = add("demo", parents=[model], help="run the real-model example across the fabric")
    command.set_defaults(run=run_demo)
    command.add_argument("--backend", default="SPRAY")

    command = add("plot", parents=[stored], help="draw the results")
    command.set_defaults(run=run_plot)
    command.add_argument("--images", type=Path, default=ROOT / "docs/images")

    command = add("report", parents=[stored], help="print the results; fails if a mark is missed")
    command.set_defaults(run=run_report)

    args = parser.parse_args()
    if "nixl" in getattr(args, "contenders", ()) and not os.access(args.peer, os.X_OK):
        parser.error(f"--peer {args.peer} is not a program")
    return args


def main() -> int:
    args = parse_arguments()
    sys.path.append(str(ROOT / "examples"))
    try:
        return int(args.run(args))
    except FabricError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
