"""Measures what kvferry promises besides bandwidth, and fails if it misses a mark.

Times are compared only with others from the same run. Each measurement starts fresh processes.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from routes import ROUTES
from runner import measure

MIB = 1 << 20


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

    def __str__(self) -> str:
        wanted = f"{'at least' if self.at_least else 'under'} {self.limit:g}"
        return (
            f"{'ok  ' if self.is_met() else 'MISS'} {self.name:<54} "
            f"{self.value:7.2f} {self.unit:<4}{wanted:<14}{self.detail}"
        ).rstrip()


def pacing_marks(route: str) -> Iterator[Mark]:
    got = measure(sys.executable, ["pacing.py", route], ROUTES[route].environment)
    yield Mark(
        f"{route}: posting 65,536 blocks, of their transfer",
        100 * got["post_s"] / got["transfer_s"],
        "%",
        2,
        detail=f"{got['post_s'] * 1e6:.0f} us of {got['transfer_s'] * 1e3:.1f} ms",
    )
    for clock in ("request", "wall"):
        lazy, tight = got[f"lazy_{clock}_GBps"], got[f"tight_{clock}_GBps"]
        # "The same" leaves room for noise, and on the wall clock for noticing the end late.
        yield Mark(
            f"{route}: polling every 20 ms, of tight ({clock} clock)",
            100 * lazy / tight,
            "%",
            90,
            at_least=True,
            detail=f"{lazy:.2f} and {tight:.2f} GB/s",
        )


def footprint_marks(route: str) -> Iterator[Mark]:
    got = measure(sys.executable, ["footprint.py", route], ROUTES[route].environment)
    yield Mark(f"{route}: idle alone, of a core", 100 * got["idle_alone"], "%", 0.5)
    for side in ("initiator", "target"):
        yield Mark(f"{route}: idle {side}, of a core", 100 * got[f"idle_{side}"], "%", 0.5)
        yield Mark(f"{route}: memory of the {side}", got[f"bytes_{side}"] / MIB, "MiB", 32)


def preparing_marks(peer: str | None) -> Iterator[Mark]:
    ours = measure(sys.executable, ["preparing.py", "kvferry.nixl"], {})
    yield Mark("a million descriptors: memory kept", ours["bytes"] / MIB, "MiB", 1)
    if peer is None:
        print(f"skip preparing them took {ours['seconds'] * 1e3:.2f} ms; --peer compares with NIXL")
        return
    theirs = measure(peer, ["preparing.py", "nixl._api"], {})
    yield Mark(
        "a million descriptors: prepared faster than by NIXL",
        theirs["seconds"] / ours["seconds"],
        "x",
        10,
        at_least=True,
        detail=f"{ours['seconds'] * 1e3:.2f} and {theirs['seconds'] * 1e3:.1f} ms",
    )


def all_marks(peer: str | None, routes: list[str]) -> Iterator[Mark]:
    yield from preparing_marks(peer)
    for route in routes:
        yield from pacing_marks(route)
        yield from footprint_marks(route)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", metavar="PYTHON", help="an interpreter that has NIXL installed")
    parser.add_argument("--routes", nargs="+", choices=list(ROUTES), default=list(ROUTES))
    args = parser.parse_args()
    if args.peer is not None and not os.access(args.peer, os.X_OK):
        parser.error(f"--peer {args.peer} is not a program")
    missed = 0
    for mark in all_marks(args.peer, args.routes):
        print(mark, flush=True)
        missed += not mark.is_met()
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
