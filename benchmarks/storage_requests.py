"""Times scattered requests to one file through NIXL's API, as storage.py asks for them.

Usage: storage_requests.py MODULE FILE cached|direct [PARAMETER=VALUE]...

Each line of input is an operation, a block size and a count, and is answered with the seconds that
such a request took, from making it to releasing it, polled in a tight loop. It takes fresh blocks
at random, from the file and from a pool of the same size. Each new case is first checked.
"""

import importlib
import mmap
import os
import statistics
import sys
import time
from typing import Any

import numpy as np

SINGLE_REQUESTS = 100


class Bench:
    def __init__(self, module: str, path: str, mode: str, parameters: dict[str, str]) -> None:
        api = importlib.import_module(module)
        self.agent = api.nixl_agent("bench", api.nixl_agent_config(backends=[]))
        self.agent.create_backend("POSIX", parameters)
        self.is_direct = mode == "direct"
        self.file = os.open(path, os.O_RDWR | (os.O_DIRECT if self.is_direct else 0))
        self.witness = os.open(path, os.O_RDONLY)
        self.size = os.fstat(self.file).st_size
        self.random = np.random.default_rng()
        self.pool = np.frombuffer(mmap.mmap(-1, self.size, mmap.MAP_PRIVATE), np.uint64)
        self.pool[:] = 1
        self.case = ("", 0)
        self.agent.register_memory([(self.pool.ctypes.data, self.size, 0, "")], "DRAM")
        self.agent.register_memory([(0, self.size, self.file, "")], "FILE")

    def prepare(self, block: int) -> tuple[Any, Any]:
        rows = np.zeros((self.size // block, 3), np.uint64)
        rows[:, 0], rows[:, 1] = np.arange(len(rows)) * block, block
        in_memory = rows + np.array([self.pool.ctypes.data, 0, 0], np.uint64)
        in_file = rows + np.array([0, 0, self.file], np.uint64)
        prepare = self.agent.prep_xfer_dlist
        return prepare("NIXL_INIT_AGENT", in_memory, "DRAM"), prepare("bench", in_file, "FILE")

    def pick(self, block: int, count: int) -> Any:
        return self.random.permutation(self.size // block)[:count].astype(np.int32)

    def seconds(self, op: str, lists: tuple[Any, Any], local: Any, remote: Any) -> float:
        start = time.perf_counter()
        handle = self.agent.make_prepped_xfer(op, lists[0], local, lists[1], remote)
        state = self.agent.transfer(handle)
        while state == "PROC":
            state = self.agent.check_xfer_state(handle)
        self.agent.release_xfer_handle(handle)
        assert state == "DONE"
        return time.perf_counter() - start

    def check(self, op: str, block: int, lists: tuple[Any, Any], count: int) -> None:
        local, remote = self.pick(block, count), self.pick(block, count)
        blocks = self.pool.reshape(-1, block // 8)
        blocks[local, 0] = blocks[local, -1] = self.random.integers(1 << 62, size=count)
        self.seconds(op, lists, local, remote)
        for ours, theirs in zip(local, remote, strict=True):
            assert os.pread(self.witness, block, int(theirs) * block) == blocks[ours].tobytes()

    def run(self, op: str, block: int, count: int) -> float:
        if self.case != (op, block):
            self.case, self.lists = (op, block), self.prepare(block)
            self.check(op, block, self.lists, min(count, 256))
            if self.is_direct:
                os.posix_fadvise(self.witness, 0, 0, os.POSIX_FADV_DONTNEED)
        repeats = SINGLE_REQUESTS if count == 1 else 1
        picks = (self.pick(block, count * repeats).reshape(repeats, count) for _ in range(2))
        return statistics.median(self.seconds(op, self.lists, *p) for p in zip(*picks, strict=True))


def main(module: str, path: str, mode: str, *parameters: str) -> None:
    bench = Bench(module, path, mode, dict(each.split("=", 1) for each in parameters))
    for line in sys.stdin:
        op, block, count = line.split()
        print("seconds", bench.run(op, int(block), int(count)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
