"""A figure, and the mark that it has to reach."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Mark:
    name: str
    value: float
    unit: str
    limit: float
    at_least: bool = False
    detail: str = ""

    def is_met(self) -> bool:
        return self.value >= self.limit if self.at_least else self.value < self.limit

    @property
    def wanted(self) -> str:
        return f"{'at least' if self.at_least else 'under'} {self.limit:g}"

    def __str__(self) -> str:
        return (
            f"{'ok  ' if self.is_met() else 'MISS'} {self.name:<54} "
            f"{self.value:7.2f} {self.unit:<4}{self.wanted:<15}{self.detail}"
        ).rstrip()


def print_marks(marks: Iterable[Mark], indent: str = "") -> int:
    """Returns how many were missed."""
    missed = 0
    for mark in marks:
        print(f"{indent}{mark}", flush=True)
        missed += not mark.is_met()
    return missed
