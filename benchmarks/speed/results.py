"""What was measured, and the JSON file that gathers the parts."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path


class BenchError(Exception):
    """A measurement could not be made, or its results could not be read."""


@dataclass
class Part:
    shrink: int = 1
    samples: dict[str, dict[str, dict[str, list[float]]]] = field(default_factory=dict)
    """By contender, case and figure: a value for each round."""

    def add(self, contender: str, case: str, figures: dict[str, float]) -> None:
        stored = self.samples.setdefault(contender, {}).setdefault(case, {})
        for name, value in figures.items():
            stored.setdefault(name, []).append(value)

    def figures(self, contender: str, case: str) -> dict[str, float]:
        """The medians of the rounds. A limit's speed is that of the best of its ways."""
        stored = self.samples.get(contender, {}).get(case, {})
        medians = {name: statistics.median(values) for name, values in stored.items()}
        if ways := [value for name, value in medians.items() if name.startswith("GB/s ")]:
            medians["GB/s"] = max(ways)
        return medians


Results = dict[str, Part]


def rounded(value: float) -> str:
    """To two or three digits, with no exponent."""
    return f"{value:.{sum(value < bound for bound in (100, 10, 0.1, 0.01))}f}"


def load(path: Path) -> Results:
    try:
        return {name: Part(**part) for name, part in json.loads(path.read_text()).items()}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise BenchError(f"cannot read results from {path}: {error}") from None


def save(results: Results, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({name: asdict(part) for name, part in results.items()}) + "\n")
