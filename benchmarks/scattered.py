"""Times scattered requests between two processes, through whichever module has NIXL's interface.

Usage: scattered.py MODULE BACKEND. Prints GB/s for each operation and block size, and a latency.
"""

import importlib
import json
import mmap
import multiprocessing
import os
import statistics
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray

POOL_BYTES = 512 << 20
REQUEST_BYTES = 128 << 20
MOST_BLOCKS = 65536
BLOCK_SIZES = (512, 4096, 32768, 262144, 2097152)
TIMED_REQUESTS = 7
LATENCY_REQUESTS = 2000
STAMP_SPACING = 512

Picks = NDArray[np.int32]


class Pool:
    """Registered memory in small pages, with one word of each 512 bytes serving as a stamp."""

    def __init__(self, name: str, module: str, backend: str) -> None:
        api = importlib.import_module(module)
        self.agent = api.nixl_agent(name, api.nixl_agent_config(backends=[backend]))
        memory = mmap.mmap(-1, POOL_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        self.stamps = np.frombuffer(memory, np.int64)[:: STAMP_SPACING // 8]
        self.address = self.stamps.ctypes.data
        self.restamp(0)
        self.agent.register_memory([(self.address, POOL_BYTES, 0, "")], "DRAM")

    def describe(self) -> tuple[bytes, int]:
        return self.agent.get_agent_metadata(), self.address

    def restamp(self, first: int) -> None:
        self.stamps[:] = np.arange(first, first + len(self.stamps))

    def stamps_of(self, block: int, picks: Picks) -> NDArray[np.int64]:
        return self.stamps.reshape(-1, block // STAMP_SPACING)[picks]


def serve(pipe: Connection, module: str, backend: str) -> None:
    pool = Pool("target", module, backend)
    while call := pipe.recv():
        pool.agent.get_new_notifs()
        pipe.send(getattr(pool, call[0])(*call[1:]))
    os._exit(0)


class Initiator:
    def __init__(self, pipe: Connection, module: str, backend: str) -> None:
        self.pipe = pipe
        self.pool = Pool("initiator", module, backend)
        self.random = np.random.default_rng(1)
        metadata, self.target_address = self.ask("describe")
        self.pool.agent.add_remote_agent(metadata)

    def ask(self, *call: Any) -> Any:
        self.pipe.send(call)
        return self.pipe.recv()

    def prepare(self, block: int) -> list[Any]:
        rows = np.zeros((POOL_BYTES // block, 3), np.uint64)
        rows[:, 1] = block
        lists = []
        for name, address in (("", self.pool.address), ("target", self.target_address)):
            rows[:, 0] = np.arange(address, address + POOL_BYTES, block)
            lists.append(self.pool.agent.prep_xfer_dlist(name, rows, "DRAM"))
        return lists

    def pick(self, block: int, count: int) -> Picks:
        """Only even blocks, so that none can be merged with a neighbour."""
        return 2 * self.random.permutation(POOL_BYTES // block // 2)[:count].astype(np.int32)

    def seconds_for(self, operation: str, lists: list[Any], ours: Picks, theirs: Picks) -> float:
        agent = self.pool.agent
        start = time.perf_counter()
        handle = agent.make_prepped_xfer(operation, lists[0], ours, lists[1], theirs, b"moved")
        state = agent.transfer(handle)
        while state != "DONE":
            state = agent.check_xfer_state(handle)
        agent.release_xfer_handle(handle)
        return time.perf_counter() - start

    def gigabytes_per_second(self, operation: str, block: int) -> float:
        lists, count = self.prepare(block), min(MOST_BLOCKS, REQUEST_BYTES // block)
        self.pool.restamp(0)
        self.ask("restamp", POOL_BYTES)
        times = []
        for _ in range(1 + TIMED_REQUESTS):
            ours, theirs = self.pick(block, count), self.pick(block, count)
            times.append(self.seconds_for(operation, lists, ours, theirs))
        arrived = np.array_equal(
            self.pool.stamps_of(block, ours), self.ask("stamps_of", block, theirs)
        )
        if not arrived:
            raise RuntimeError(f"the two sides differ after a {operation} of {block} B blocks")
        return block * count / statistics.median(times[1:]) / 1e9

    def latency_microseconds(self) -> float:
        lists = self.prepare(4096)
        ours, theirs = (self.pick(4096, LATENCY_REQUESTS).reshape(-1, 1) for _ in range(2))
        times = [self.seconds_for("READ", lists, *pair) for pair in zip(ours, theirs, strict=True)]
        return 1e6 * statistics.median(times)


def main(module: str, backend: str) -> None:
    pipe, theirs = multiprocessing.Pipe()
    spawn = multiprocessing.get_context("spawn")
    target = spawn.Process(target=serve, args=(theirs, module, backend), daemon=True)
    target.start()
    theirs.close()
    initiator = Initiator(pipe, module, backend)
    figures = {"latency": initiator.latency_microseconds()}
    for operation in ("READ", "WRITE"):
        for block in BLOCK_SIZES:
            figures[f"{operation} {block}"] = initiator.gigabytes_per_second(operation, block)
    print(json.dumps(figures), flush=True)
    pipe.send(None)
    target.join()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
