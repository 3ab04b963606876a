"""The samples of each part, how they are taken, and the JSON file that holds them."""

import json
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.runner.process import BenchError, Figures


@dataclass
class Samples:
    machine: str = ""
    shrink: int = 1
    trial: str = ""
    """Why the figures mean nothing, if so. A trial's targets are not judged."""
    notes: list[str] = field(default_factory=list)
    values: dict[str, dict[str, dict[str, list[float]]]] = field(default_factory=dict)
    """By engine, case and figure: a value for each round."""

    def add(self, engine: str, case: str, figures: Figures) -> None:
        for name, value in figures.items():
            stored = self.values.setdefault(engine, {}).setdefault(case, {})
            stored.setdefault(name, []).append(value)

    def all(self, engine: str, case: str) -> dict[str, list[float]]:
        """Empty if the engine was not measured in that case."""
        return self.values.get(engine, {}).get(case, {})

    def medians(self, engine: str, case: str) -> Figures:
        return {name: statistics.median(each) for name, each in self.all(engine, case).items()}

    def take_turns(
        self,
        engines: Iterable[str],
        cases: Iterable[str],
        measure: Callable[[str, str], Figures],
        rounds: int,
        warm_up: bool = False,
    ) -> None:
        """Adds measure(engine, case) for each round, after one that is discarded if `warm_up`.

        The engines alternate at each case, so that a slow spell of the machine affects all alike,
        and each round starts with another engine.
        """
        order, cases = list(engines), list(cases)
        for number in range(-warm_up, rounds):
            for case in cases:
                for engine in order:
                    figures = measure(engine, case)
                    if number >= 0:
                        self.add(engine, case, figures)
            order = order[1:] + order[:1]


Results = dict[str, Samples]
"""By the name of the part."""


def load(path: Path) -> Results:
    try:
        return {name: Samples(**part) for name, part in json.loads(path.read_text()).items()}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise BenchError(f"cannot read results from {path}: {error}") from None


def save(results: Mapping[str, Samples], path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({name: asdict(part) for name, part in results.items()}) + "\n")
    except OSError as error:
        raise BenchError(f"cannot write results to {path}: {error}") from None
