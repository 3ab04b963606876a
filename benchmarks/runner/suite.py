"""What a suite gives the runner, and the options that it gets back."""

import argparse
import copy
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

from benchmarks.runner.results import Samples
from benchmarks.runner.targets import Target

KIB, MIB = 1 << 10, 1 << 20
OPERATIONS = ("READ", "WRITE")

Table = list[list[str]]
"""The first row is the heading."""

Value = TypeVar("Value")


@dataclass(frozen=True)
class Engine:
    """One of the things that a part compares: a library, with its settings."""

    label: str
    library: str = "kvferry"
    """kvferry, nixl or mooncake; or baseline, for a C loop that `backend` names."""
    backend: str = "UCX"
    options: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


class Options(argparse.Namespace):
    """The command line. A suite's own options are further attributes."""

    engines: list[str] | None = None
    rounds: int
    shrink: int
    programs: Path

    def with_default_rounds(self, rounds: int) -> Self:
        options = copy.copy(self)
        options.rounds = self.rounds or rounds
        return options

    def chosen(self, engines: Mapping[str, Value], *default: str) -> dict[str, Value]:
        """Those that --engines names, else those in `default`, else all."""
        names = self.engines or default or engines
        return {name: engine for name, engine in engines.items() if name in names}

    def python(self, engine: Engine) -> str:
        """The interpreter that has the engine's library."""
        return sys.executable if engine.library == "kvferry" else getattr(self, engine.library)


@dataclass(frozen=True)
class Part:
    """Measured as a whole, so that its figures can be compared with each other."""

    measure: Callable[[Options, Samples], None]
    tables: Callable[[Samples], Iterable[Table]] = lambda _: ()
    targets: Callable[[Samples], Iterable[Target]] = lambda _: ()
    rounds: int = 3


@dataclass(frozen=True)
class Suite:
    parts: dict[str, Part]
    engines: Sequence[str] = ()
    add_options: Callable[[argparse.ArgumentParser], None] = lambda _: None
    plots: str | None = None
    """The name of a module whose figures(results) yields file names and matplotlib figures."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
