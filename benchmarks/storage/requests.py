"""Times scattered requests to one file through NIXL's interface, in one engine's Python.

A request takes fresh blocks at random, from the file and from a pool of the same size. It is timed
from its creation to its release. The bytes of each new case are checked first.
"""

import contextlib
import mmap
import os
import statistics
import time
from typing import Any

import numpy as np

from benchmarks.runner import nixl_api
from benchmarks.runner.suite import Engine

SINGLE_REQUESTS = 100


class FileRequests:
    def __init__(self, engine: Engine, path: str, is_direct: bool) -> None:
        api = nixl_api.load(engine.library)
        self.agent = api.nixl_agent("bench", api.nixl_agent_config(backends=[]))
        self.agent.create_backend("POSIX", engine.options)
        self.is_direct = is_direct
        self.file = os.open(path, os.O_RDWR | (os.O_DIRECT if self.is_direct else 0))
        self.checked_file = os.open(path, os.O_RDONLY)
        self.size = os.fstat(self.file).st_size
        self.random = np.random.default_rng()
        memory = mmap.mmap(-1, self.size, mmap.MAP_PRIVATE)
        if is_direct:
            # Or the engine that starts first gets scattered pages, and more DMA segments.
            with contextlib.suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
        self.pool = np.frombuffer(memory, np.uint64)
        self.pool[:] = 1
        self.case = ("", 0)
        self.agent.register_memory([(self.pool.ctypes.data, self.size, 0, "")], "DRAM")
        self.agent.register_memory([(0, self.size, self.file, "")], "FILE")

    def prepare(self, block: int) -> tuple[Any, Any]:
        offsets = np.arange(self.size // block) * block
        in_memory = nixl_api.rows_of(self.pool.ctypes.data, offsets, block)
        in_file = nixl_api.rows_of(0, offsets, block, self.file)
        prepare = self.agent.prep_xfer_dlist
        return prepare("NIXL_INIT_AGENT", in_memory, "DRAM"), prepare("bench", in_file, "FILE")

    def pick(self, block: int, count: int) -> Any:
        return self.random.permutation(self.size // block)[:count].astype(np.int32)

    def seconds(self, op: str, lists: tuple[Any, Any], local: Any, remote: Any) -> float:
        start = time.perf_counter()
        handle = self.agent.make_prepped_xfer(op, lists[0], local, lists[1], remote)
        nixl_api.transfer(self.agent, handle)
        self.agent.release_xfer_handle(handle)
        return time.perf_counter() - start

    def check(self, op: str, block: int, lists: tuple[Any, Any], count: int) -> None:
        local, remote = self.pick(block, count), self.pick(block, count)
        blocks = self.pool.reshape(-1, block // 8)
        blocks[local, 0] = blocks[local, -1] = self.random.integers(1 << 62, size=count)
        self.seconds(op, lists, local, remote)
        for ours, theirs in zip(local, remote, strict=True):
            assert os.pread(self.checked_file, block, int(theirs) * block) == blocks[ours].tobytes()

    def run(self, op: str, block: int, count: int) -> float:
        if self.case != (op, block):
            self.case, self.lists = (op, block), self.prepare(block)
            self.check(op, block, self.lists, min(count, 256))
            if self.is_direct:
                os.posix_fadvise(self.checked_file, 0, 0, os.POSIX_FADV_DONTNEED)
        repeats = SINGLE_REQUESTS if count == 1 else 1
        picks = (self.pick(block, count * repeats).reshape(repeats, count) for _ in range(2))
        return statistics.median(self.seconds(op, self.lists, *p) for p in zip(*picks, strict=True))
