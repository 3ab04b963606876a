"""What was measured, and the JSON file that gathers it over several runs."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from fabric.cases import CASES
from fabric.network import FabricError


@dataclass
class Cell:
    """One contender in one case and direction."""

    contender: str
    case: str
    operation: str
    seconds: list[list[float]] = field(default_factory=list)
    """The rounds that finished, for each set of connections."""
    stalls: int = 0
    """Sets of connections that were given up."""
    skews_s: list[float] = field(default_factory=list)
    wire_bytes: int = 0
    wire_packets: int = 0
    queue_drops: int = 0
    sent_bytes: float | None = None
    resent_bytes: float | None = None

    @property
    def key(self) -> str:
        return f"{self.case} {self.operation} {self.contender}"

    @property
    def rounds(self) -> list[float]:
        return [seconds for repeat in self.seconds for seconds in repeat]

    @property
    def mbit(self) -> float:
        """By mean time, since a median would hide timeouts and unlucky paths. 0 after a stall."""
        if self.stalls:
            return 0
        return CASES[self.case].megabits / statistics.mean(map(statistics.mean, self.seconds))

    @property
    def share(self) -> float:
        return self.mbit / CASES[self.case].ceiling_mbit

    def percentile_s(self, percent: float) -> float:
        return float("inf") if self.stalls else float(np.percentile(self.rounds, percent))

    @property
    def dropped(self) -> float:
        return self.queue_drops / self.wire_packets

    @property
    def wire_over_payload(self) -> float:
        return self.wire_bytes * 8 / 1e6 / (len(self.rounds) * CASES[self.case].megabits)

    @property
    def resent(self) -> float | None:
        if self.resent_bytes is None or not self.sent_bytes:
            return None
        return self.resent_bytes / self.sent_bytes


@dataclass
class FirstToken:
    """One run, in which the contenders took turns. The lists hold seconds, by contender."""

    model: str
    prompt_tokens: int
    cache_bytes: int
    total: dict[str, list[float]]
    transfer: dict[str, list[float]]


@dataclass
class Results:
    cells: dict[str, Cell] = field(default_factory=dict)
    first_token: FirstToken | None = None

    def find(self, case: str, operation: str, contender: str) -> Cell | None:
        return self.cells.get(Cell(contender, case, operation).key)

    @classmethod
    def load(cls, path: Path) -> "Results":
        if not path.exists():
            return cls()
        try:
            stored = json.loads(path.read_text())
            cells = {key: Cell(**cell) for key, cell in stored["cells"].items()}
            return cls(cells, stored["first_token"] and FirstToken(**stored["first_token"]))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise FabricError(f"{path} does not hold this benchmark's results: {error}") from None

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self)) + "\n")
