"""Prepares a million evenly spaced descriptors through NIXL's interface, kvferry's or the real."""

import importlib
import json
import mmap
import sys
import time
from statistics import median

import numpy as np

from usage import resident_bytes

COUNT = 1_000_000
BLOCK_BYTES = 512
ROUNDS = 9


def main() -> None:
    api = importlib.import_module(sys.argv[1])
    # NIXL's progress thread spins, and would slow the caller that is being timed.
    agent = api.nixl_agent("preparing", api.nixl_agent_config(enable_prog_thread=False))
    pool = np.frombuffer(mmap.mmap(-1, COUNT * BLOCK_BYTES), np.uint8)
    agent.register_memory([(pool.ctypes.data, pool.nbytes, 0, "")], "DRAM")
    rows = np.zeros((COUNT, 3), np.uint64)
    rows[:, 0] = pool.ctypes.data + np.arange(COUNT) * BLOCK_BYTES
    rows[:, 1] = BLOCK_BYTES

    # All the lists are kept, so that memory freed earlier cannot hide what they hold.
    handles, seconds = [], []
    before = resident_bytes()
    for _ in range(ROUNDS):
        start = time.perf_counter()
        handles.append(agent.prep_xfer_dlist("NIXL_INIT_AGENT", rows, "DRAM"))
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"seconds": median(seconds), "bytes": (resident_bytes() - before) / ROUNDS}))


if __name__ == "__main__":
    main()
