"""A figure, and the limit that it must reach or stay under."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    unit: str
    limit: float
    at_least: bool = False
    detail: str = ""
    group: str = ""
    """The heading under which the report counts it; by default the name of its part."""

    def is_met(self) -> bool:
        return self.value >= self.limit if self.at_least else self.value < self.limit

    @property
    def wanted(self) -> str:
        return f"{'at least' if self.at_least else 'under'} {self.limit:g}"
