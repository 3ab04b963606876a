"""The comparisons. Each is measured as a whole, so that its figures can be set side by side."""

from dataclasses import dataclass

from speed.cases import OTHER_SHAPES, SIZES, STANDARD_CASES, Case, Shape, in_both_directions
from speed.contenders import ON_HOST, OVER_TCP, Contender


@dataclass(frozen=True)
class Comparison:
    title: str
    contenders: dict[str, Contender]
    shapes: tuple[Shape, ...] = SIZES
    cases: tuple[Case, ...] = STANDARD_CASES


def _other_shapes(title: str, contenders: dict[str, Contender]) -> Comparison:
    on_defaults = {
        name: each
        for name, each in contenders.items()
        if each.library == "kvferry" or name == "nixl"
    }
    return Comparison(title, on_defaults, OTHER_SHAPES, in_both_directions(OTHER_SHAPES))


COMPARISONS = {
    "host": Comparison("One host", ON_HOST),
    "tcp": Comparison("TCP", OVER_TCP),
    "host-shapes": _other_shapes("One host, other shapes", ON_HOST),
    "tcp-shapes": _other_shapes("TCP, other shapes", OVER_TCP),
}
PARTS = [*COMPARISONS, "posting", "costs"]
