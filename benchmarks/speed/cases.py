"""The requests that are measured."""

from dataclasses import dataclass, replace

from benchmarks.runner.suite import KIB, MIB, OPERATIONS

POOL_BYTES = 512 * MIB


@dataclass(frozen=True)
class Shape:
    """A pool is cut into blocks of these lengths in turn, and a request takes as many of each."""

    label: str
    lengths: tuple[int, ...]
    request_bytes: int = 128 * MIB
    max_blocks: int = 65536
    local_offset: int = 0
    remote_offset: int = 0
    one_at_a_time: bool = False
    """Each block is a request of its own, and the figure is a latency."""

    @property
    def mean_length(self) -> float:
        return sum(self.lengths) / len(self.lengths)

    @property
    def blocks(self) -> int:
        return max(
            len(self.lengths), min(self.max_blocks, int(self.request_bytes / self.mean_length))
        )

    def shrunk(self, times: int) -> "Shape":
        return replace(
            self, request_bytes=self.request_bytes // times, max_blocks=self.max_blocks // times
        )


@dataclass(frozen=True)
class Case:
    operation: str
    shape: Shape

    @property
    def name(self) -> str:
        return f"{self.operation} {self.shape.label}"


def in_both_directions(shapes: tuple[Shape, ...]) -> tuple[Case, ...]:
    return tuple(Case(operation, shape) for operation in OPERATIONS for shape in shapes)


SIZES = (
    Shape("512 B", (512,)),
    Shape("4 KiB", (4 * KIB,)),
    Shape("32 KiB", (32 * KIB,)),
    Shape("256 KiB", (256 * KIB,)),
    Shape("2 MiB", (2 * MIB,)),
)
OTHER_SHAPES = (
    Shape("1152 B", (1152,)),
    Shape("18 KiB", (18 * KIB,)),
    Shape("72 KiB", (72 * KIB,)),
    Shape("4 KiB, unaligned", (4 * KIB,), local_offset=13, remote_offset=35),
    Shape("mixed sizes", (1152, 4 * KIB, 18 * KIB, 72 * KIB)),
    *(Shape(f"{size} MiB of 32 KiB", (32 * KIB,), size * MIB) for size in (1, 4, 16)),
)
LATENCY = Case("READ", Shape("one 4 KiB block", (4 * KIB,), max_blocks=3000, one_at_a_time=True))
STANDARD_CASES = (LATENCY, *in_both_directions(SIZES))
