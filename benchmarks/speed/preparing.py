"""Prepares a million evenly spaced descriptors through NIXL's interface, kvferry's or the real."""

import mmap
import time
from statistics import median

import numpy as np

from benchmarks.runner import nixl_api
from benchmarks.runner.machine import resident_bytes
from benchmarks.runner.process import Figures

COUNT = 1_000_000
BLOCK_BYTES = 512
ROUNDS = 9


def measure(library: str) -> Figures:
    api = nixl_api.load(library)
    # NIXL's progress thread spins, and would slow the caller that is being timed.
    agent = api.nixl_agent("preparing", api.nixl_agent_config(enable_prog_thread=False))
    pool = np.frombuffer(mmap.mmap(-1, COUNT * BLOCK_BYTES), np.uint8)
    agent.register_memory([(pool.ctypes.data, pool.nbytes, 0, "")], "DRAM")
    rows = nixl_api.rows_of(pool.ctypes.data, np.arange(COUNT) * BLOCK_BYTES, BLOCK_BYTES)

    # All the lists are kept, so that memory freed earlier cannot hide what they hold.
    handles, seconds = [], []
    before = resident_bytes()
    for _ in range(ROUNDS):
        start = time.perf_counter()
        handles.append(agent.prep_xfer_dlist("NIXL_INIT_AGENT", rows, "DRAM"))
        seconds.append(time.perf_counter() - start)
    return {"seconds": median(seconds), "bytes": (resident_bytes() - before) / ROUNDS}
