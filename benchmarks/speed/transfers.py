"""Times one engine's requests between two processes. It runs in that engine's Python."""

import ctypes
import os
import statistics
import time
from multiprocessing.connection import Connection
from operator import attrgetter
from typing import Any

import numpy as np

from benchmarks.runner.process import Figures
from benchmarks.runner.worker import Worker
from benchmarks.speed.cases import Shape
from benchmarks.speed.engines import SpeedEngine
from benchmarks.speed.libraries import Layout, Mooncake, Nixl, Request
from benchmarks.speed.pool import Numbers, Pool

# A turn has as many timed requests as fit into this time, within these bounds.
TURN_S, MIN_REQUESTS, MAX_REQUESTS = 0.15, 3, 25
POLLS_PER_PIPE_CHECK = 256


class Side:
    def __init__(self, engine: SpeedEngine, role: str, pool_bytes: int) -> None:
        if engine.pinned:
            choose = min if role == "initiator" else max
            os.sched_setaffinity(0, [choose(os.sched_getaffinity(0))])
        self.pool = Pool(pool_bytes, engine.allocates)
        kind = Mooncake if engine.library == "mooncake" else Nixl
        self.library = kind(engine, role, self.pool)

    def describe(self) -> tuple[Any, int]:
        return self.library.metadata(), self.pool.address

    def call(self, method: str, *arguments: Any) -> Any:
        return attrgetter(method)(self)(*arguments)

    def poll_until(self, pipe: Connection) -> None:
        """Makes progress for a library that has no thread of its own, until `pipe` is readable."""
        while self.library.needs_polling and not pipe.poll():
            for _ in range(POLLS_PER_PIPE_CHECK):
                self.library.poll()


def cpu_clock_of(pid: int) -> int:
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return clock.value


def seconds_of(request: Request) -> float:
    start = time.perf_counter()
    request()
    return time.perf_counter() - start


class Initiator:
    def __init__(self, engine: SpeedEngine, pool_bytes: int) -> None:
        # The target shares this process's group, and so is stopped and killed with it.
        self.target = Worker("the target", Side, engine, "target", pool_bytes)
        self.cpu_clocks = time.CLOCK_PROCESS_CPUTIME_ID, cpu_clock_of(self.target.pid)
        self.side = Side(engine, "initiator", pool_bytes)
        self.library, self.random = self.side.library, np.random.default_rng(1)
        metadata, self.target_address = self.call_target("describe")
        self.library.add_peer(metadata)

    def call_target(self, method: str, *arguments: object) -> Any:
        self.target.ask(method, *arguments)
        self.side.poll_until(self.target.pipe)
        return self.target.answer()

    def cpu_seconds(self) -> float:
        return sum(map(time.clock_gettime, self.cpu_clocks))

    def lay_out(self, shape: Shape) -> Layout:
        room = self.side.pool.size - max(shape.local_offset, shape.remote_offset)
        lengths = np.tile(shape.lengths, room // sum(shape.lengths))
        starts = np.cumsum(lengths) - lengths
        local = starts + self.side.pool.address + shape.local_offset
        return Layout(local, starts + self.target_address + shape.remote_offset, lengths)

    def pick(self, shape: Shape, layout: Layout) -> tuple[Numbers, Numbers]:
        """Fresh blocks for both sides. None follows its neighbour, so none can be merged."""
        kinds = len(shape.lengths)
        groups, each = len(layout.lengths) // kinds, shape.blocks // kinds
        order = self.random.permutation(each * kinds)

        def for_one_side() -> Numbers:
            while True:
                chosen = [self.random.choice(groups, each, replace=False) for _ in range(kinds)]
                picks: Numbers = (np.column_stack(chosen) * kinds + range(kinds)).ravel()[order]
                if 1 not in np.abs(np.diff(picks)):
                    return picks

        return for_one_side(), for_one_side()

    def run_checked(self, operation: str, shape: Shape, layout: Layout) -> list[float]:
        """Moves one set of blocks, and then checks every byte of the destination's pool."""
        local, remote = self.pick(shape, layout)
        ends = [
            (self.side.call, layout.local[local] - self.side.pool.address),
            (self.call_target, layout.remote[remote] - self.target_address),
        ]
        (destination, starts), (source, sources) = ends if operation == "READ" else ends[::-1]
        pieces = len(local) if shape.one_at_a_time else 1
        pairs = zip(local.reshape(pieces, -1), remote.reshape(pieces, -1), strict=True)
        requests = [self.library.request(operation, *pair) for pair in pairs]
        source("pool.fill")
        destination("pool.clear")
        times = [seconds_of(request) for request in requests]
        self.call_target("library.await_notifications", pieces)
        if not destination("pool.holds_only", starts, sources, layout.lengths[local]):
            raise RuntimeError(f"wrong bytes after a {operation} of {shape.label}")
        return times

    def measure(self, operation: str, shape: Shape) -> Figures:
        layout = self.lay_out(shape)
        self.library.prepare(layout)
        first = self.run_checked(operation, shape, layout)
        if shape.one_at_a_time:
            median, p99 = 1e6 * np.percentile(first[len(first) // 10 :], [50, 99])
            return {"median us": median, "p99 us": p99}

        count = min(max(round(TURN_S / first[0]), MIN_REQUESTS), MAX_REQUESTS)
        picks = [self.pick(shape, layout) for _ in range(count)]
        requests = [self.library.request(operation, *pair) for pair in picks]
        # The kernel updates a running thread's time only at a tick, so one span covers them all.
        before = self.cpu_seconds()
        times = [seconds_of(request) for request in requests]
        cpu = self.cpu_seconds() - before
        self.call_target("library.await_notifications", count)
        size = int(layout.lengths[picks[0][0]].sum())
        return {
            "GB/s": size / statistics.median(times) / 1e9,
            "CPU ms/GB": 1e12 * cpu / (count * size),
        }
