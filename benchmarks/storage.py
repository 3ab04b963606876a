"""kvferry's POSIX and NIXL's take turns at one file, request by request. Prints medians."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from marks import Mark, print_marks
from runner import measure

KIB, MIB = 1 << 10, 1 << 20
FILE_BYTES, REQUEST_BYTES = 512 * MIB, 128 * MIB
MOST_DIRECT_BLOCKS = 4096
NIXL_WAYS = {"default": [], "use_aio": ["use_aio=true"], "use_uring": ["use_uring=true"]}
# For READ from the page cache, by block size: the NIXL to beat, and by how much.
MARKS: dict[int, list[tuple[str, float]]] = {
    4 * KIB: [("default", 10), ("use_uring", 1.5)],
    256 * KIB: [("default", 2)],
}
REQUESTS = str(Path(__file__).with_name("storage_requests.py"))
PARTS = ["cached", "direct", "memory"]


class Player:
    def __init__(self, *command: str) -> None:
        self.process = subprocess.Popen(
            command,
            env=os.environ | {"NIXL_LOG_LEVEL": "WARN", "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def seconds(self, op: str, block: int, count: int) -> float:
        assert self.process.stdin
        assert self.process.stdout
        print(op, block, count, file=self.process.stdin, flush=True)
        for line in self.process.stdout:  # NIXL logs there too
            if line.startswith("seconds "):
                return float(line.split()[1])
        sys.exit(f"{self.process.args!r} failed")


def cases(mode: str) -> Iterator[tuple[str, int, int]]:
    for op in ("READ", "WRITE"):
        for block in (4 * KIB, 32 * KIB, 256 * KIB, 2 * MIB):
            count = REQUEST_BYTES // block
            yield op, block, min(count, MOST_DIRECT_BLOCKS) if mode == "direct" else count
        yield op, 4 * KIB, 1


def take_turns(
    players: dict[str, Player], case: tuple[str, int, int], rounds: int
) -> dict[str, float]:
    names = list(players)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(players[name].seconds(*case))
    return {name: statistics.median(each[1:]) for name, each in samples.items()}


def print_row(mode: str, case: tuple[str, int, int], seconds: dict[str, float]) -> int:
    """Returns how many marks it missed."""
    op, block, count = case
    ours = seconds["kvferry"]
    title = f"{op} {block // KIB} KiB, GB/s" if count > 1 else f"{op} of one, us"
    figures = [block * count / each / 1e9 if count > 1 else each * 1e6 for each in seconds.values()]
    best = min(seconds[way] for way in NIXL_WAYS)
    figures.insert(1 + len(NIXL_WAYS), best / ours)
    print(f"{title:<22}" + "".join(f"{figure:11.2f}" for figure in figures), flush=True)
    has_marks = (mode, op) == ("cached", "READ") and count > 1
    marks = [
        Mark(f"times NIXL's {way}", seconds[way] / ours, "x", wanted, at_least=True)
        for way, wanted in MARKS.get(block, [])
        if has_marks
    ]
    return print_marks(marks, "  ")


def compare(args: argparse.Namespace, mode: str) -> int:
    """Returns how many marks were missed."""
    missed = 0
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.NamedTemporaryFile(dir=args.folder, buffering=0))
        piece = os.urandom(MIB)
        for _ in range(FILE_BYTES // MIB):
            file.write(piece)
        os.fsync(file.fileno())
        players = {"kvferry": Player(sys.executable, REQUESTS, "kvferry.nixl", file.name, mode)}
        for way, given in NIXL_WAYS.items():
            players[way] = Player(args.peer, REQUESTS, "nixl._api", file.name, mode, *given)
        limits = ("calls", "mapped") if mode == "cached" else ()
        bare = {way: Player(args.limits, file.name, way) for way in limits}
        for player in (players | bare).values():
            stack.enter_context(player.process)

        print(f"\n{mode:<22}" + "".join(f"{name:>11}" for name in [*players, "times best", *bare]))
        for case in cases(mode):
            has_limits = case[0] == "READ" and case[2] > 1
            missed += print_row(
                mode, case, take_turns(players | bare if has_limits else players, case, args.rounds)
            )
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, metavar="PYTHON", help="one that has NIXL")
    parser.add_argument("--limits", required=True, metavar="PROGRAM", help="storage_limits, built")
    parser.add_argument("--folder", default="build", help="on the disk to measure; needs 10 GiB")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=11, choices=range(1, 100), metavar="N")
    args = parser.parse_args()
    for program in (args.peer, args.limits):
        if not os.access(program, os.X_OK):
            parser.error(f"{program} is not a program")
    if not os.path.isdir(args.folder):
        parser.error(f"--folder {args.folder} is not a folder")
    missed = 0
    for part in args.parts:
        if part == "memory":
            growth = measure(sys.executable, ["storage_footprint.py", args.folder], {})["growth"]
            print(f"\nRequests of 10 GiB grew the process by {growth:.1f} MiB")
        else:
            missed += compare(args, part)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
