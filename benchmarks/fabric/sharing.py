"""How long a READ takes behind bulk READs on the same connection, beside its time alone."""

import time
from collections.abc import Iterator

from benchmarks.fabric.endpoints import BLOCK_BYTES, Move
from benchmarks.fabric.engines import ENGINES
from benchmarks.fabric.hosts import start_host
from benchmarks.fabric.network import build_fabric
from benchmarks.fabric.pool_host import PoolHost
from benchmarks.runner.process import BenchError, Figures
from benchmarks.runner.report import rounded
from benchmarks.runner.results import Samples
from benchmarks.runner.suite import MIB, Options, Table
from benchmarks.runner.targets import Target

# Under one leaf, so that the hosts' own links are the bottleneck.
READER, SENDER = "a1", "a2"
REQUEST_BYTES, BULK_BYTES = 8 * MIB, 88 * MIB
HEAD_START_S = 0.2
TIMEOUT_S = 30

# The number of bulk requests, our priority, and the most that our time may grow.
CASES = {"Behind one": (1, "normal", 2.6), "High priority, behind four": (4, "high", 1.5)}


class Reader(PoolHost):
    def time_read(self, bulk_requests: int, priority: str, shrink: int) -> float:
        ours, bulk = (size // shrink // BLOCK_BYTES for size in (REQUEST_BYTES, BULK_BYTES))
        deadline = time.monotonic() + TIMEOUT_S
        parts = [list(range(ours + i, ours + bulk, bulk_requests)) for i in range(bulk_requests)]
        ahead = [self._endpoint.post(Move("READ", SENDER, part, part)) for part in parts]
        time.sleep(HEAD_START_S / shrink)

        blocks, start = list(range(ours)), time.monotonic()
        request = self._endpoint.post(Move("READ", SENDER, blocks, blocks, priority))
        end, *others = (self._endpoint.finish(each, deadline) for each in (request, *ahead))
        if end is None or None in others:
            raise BenchError(f"a READ took over {TIMEOUT_S} s")
        moved = blocks + [block for part in parts for block in part]
        self.check_and_clear([(SENDER, moved, moved)])
        return end - start


def measure(options: Options, samples: Samples) -> None:
    ours = {name: engine for name, engine in ENGINES.items() if engine.library == "kvferry"}
    engines = options.chosen(ours, "tcp", "swift")
    blocks = (REQUEST_BYTES + BULK_BYTES) // options.shrink // BLOCK_BYTES

    def take_turn(name: str, case: str) -> Figures:
        bulk_requests, priority, _ = CASES[case]
        with (
            build_fabric([READER, SENDER]) as fabric,
            start_host(fabric, SENDER, PoolHost, engines[name], blocks, True) as sender,
            start_host(fabric, READER, Reader, engines[name], blocks, False) as reader,
        ):
            reader.call("add_peer", sender.call("info"))
            _warm_up, alone, behind = (
                reader.call("time_read", count, priority, options.shrink)
                for count in (0, 0, bulk_requests)
            )
        return {"alone ms": 1e3 * alone, "behind ms": 1e3 * behind, "times": behind / alone}

    samples.take_turns(engines, CASES, take_turn, options.rounds)


def tables(samples: Samples) -> Iterator[Table]:
    table = [["A READ of 8 MiB", "Alone, ms", "Behind 88 MiB, ms", "Times as long"]]
    for name in samples.values:
        for case in CASES:
            figures = map(rounded, samples.medians(name, case).values())
            table.append([f"{case}: {ENGINES[name].label}", *figures])
    yield table


def targets(samples: Samples) -> Iterator[Target]:
    for name in samples.values:
        for case, (_, _, limit) in CASES.items():
            yield Target(f"{case}, {name}", samples.medians(name, case)["times"], "x", limit)
