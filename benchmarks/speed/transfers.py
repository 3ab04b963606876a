"""Times one contender's requests between two processes. It runs in that contender's Python.

Usage: python -m speed.transfers CONTENDER POOL_BYTES. Each line of input is an operation and a
shape, and is answered with its figures. All of them, and the contender, are JSON.
"""

import ctypes
import faulthandler
import json
import multiprocessing
import os
import statistics
import sys
import time
from multiprocessing.connection import Connection
from operator import attrgetter
from typing import Any

import numpy as np

from speed.cases import Shape
from speed.contenders import Contender
from speed.engines import Layout, Mooncake, Nixl, Request
from speed.pool import Numbers, Pool

PATIENCE_S = 120
# A turn has as many timed requests as fit into this time, within these bounds.
TURN_S, FEWEST_REQUESTS, MOST_REQUESTS = 0.15, 3, 25
DRIVES_BETWEEN_LOOKS = 256


class Side:
    def __init__(self, contender: Contender, role: str, pool_bytes: int) -> None:
        if contender.pinned:
            choose = min if role == "initiator" else max
            os.sched_setaffinity(0, [choose(os.sched_getaffinity(0))])
        self.pool = Pool(pool_bytes)
        kind = Mooncake if contender.library == "mooncake" else Nixl
        self.engine = kind(contender, role, self.pool)

    def introduce(self) -> tuple[Any, int]:
        return self.engine.introduction(), self.pool.address

    def call(self, method: str, *arguments: Any) -> Any:
        return attrgetter(method)(self)(*arguments)

    def receive(self, pipe: Connection) -> Any:
        while self.engine.needs_driving and not pipe.poll():
            for _ in range(DRIVES_BETWEEN_LOOKS):
                self.engine.drive()
        return pipe.recv()


def serve(pipe: Connection, contender: Contender, pool_bytes: int) -> None:
    side = Side(contender, "target", pool_bytes)
    try:
        while True:
            pipe.send(side.call(*side.receive(pipe)))
    except (EOFError, ConnectionError):
        os._exit(0)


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
    def __init__(self, contender: Contender, pool_bytes: int) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        target = multiprocessing.get_context("spawn").Process(
            target=serve, args=(theirs, contender, pool_bytes), daemon=True
        )
        target.start()
        theirs.close()
        assert target.pid
        self.cpu_clocks = time.CLOCK_PROCESS_CPUTIME_ID, cpu_clock_of(target.pid)
        self.side = Side(contender, "initiator", pool_bytes)
        self.engine, self.random = self.side.engine, np.random.default_rng(1)
        introduction, self.target_address = self.call_target("introduce")
        self.engine.meet(introduction)

    def call_target(self, *call: Any) -> Any:
        self.pipe.send(call)
        return self.side.receive(self.pipe)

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
        requests = [self.engine.request(operation, *pair) for pair in pairs]
        source("pool.fill")
        destination("pool.clear")
        times = [seconds_of(request) for request in requests]
        self.call_target("engine.await_notifications", pieces)
        if not destination("pool.holds_only", starts, sources, layout.lengths[local]):
            raise RuntimeError(f"wrong bytes after a {operation} of {shape.label}")
        return times

    def measure(self, operation: str, shape: Shape) -> dict[str, float]:
        layout = self.lay_out(shape)
        self.engine.prepare(layout)
        first = self.run_checked(operation, shape, layout)
        if shape.one_at_a_time:
            median, p99 = 1e6 * np.percentile(first[len(first) // 10 :], [50, 99])
            return {"median us": median, "p99 us": p99}

        count = min(max(round(TURN_S / first[0]), FEWEST_REQUESTS), MOST_REQUESTS)
        picks = [self.pick(shape, layout) for _ in range(count)]
        requests = [self.engine.request(operation, *pair) for pair in picks]
        # The kernel updates a running thread's time only at a tick, so one span covers them all.
        before = self.cpu_seconds()
        times = [seconds_of(request) for request in requests]
        cpu = self.cpu_seconds() - before
        self.call_target("engine.await_notifications", count)
        size = int(layout.lengths[picks[0][0]].sum())
        return {
            "GB/s": size / statistics.median(times) / 1e9,
            "CPU ms/GB": 1e12 * cpu / (count * size),
        }


def main(contender: str, pool_bytes: str) -> None:
    faulthandler.dump_traceback_later(PATIENCE_S, exit=True)
    initiator = Initiator(Contender(**json.loads(contender)), int(pool_bytes))
    for line in sys.stdin:
        faulthandler.dump_traceback_later(PATIENCE_S, exit=True)
        figures = {}
        if line.strip():
            operation, shape = json.loads(line)
            figures = initiator.measure(operation, Shape(**shape))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(figures), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
