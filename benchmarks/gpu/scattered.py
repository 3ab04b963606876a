"""Times gpu_transfer's workload through NIXL's interface, in a Python that has the library."""

import ctypes
import statistics
import time
from typing import Any

import numpy as np

from benchmarks.gpu.driver import Driver
from benchmarks.runner import nixl_api
from benchmarks.runner.process import Figures
from benchmarks.runner.worker import Worker

BLOCK_BYTES = 32 << 10
BLOCK_WORDS = BLOCK_BYTES // 8
TIMED_RUNS = 5
PIN_PORTABLE_AND_MAPPED = 3


class Pool:
    def __init__(self, name: str, library: str, memory: str, blocks: int, is_source: bool) -> None:
        self.driver = Driver()
        self.driver.enter_context()
        self.is_source = is_source
        self.type = "VRAM" if memory == "vram" else "DRAM"
        self.order = np.random.default_rng(int(is_source)).permutation(blocks).astype(np.int32)
        self.words = np.zeros((blocks, BLOCK_WORDS), np.uint64)
        self.host = ctypes.c_void_p(self.words.ctypes.data)
        self.size = ctypes.c_size_t(self.words.nbytes)
        self.address = ctypes.c_uint64(self.words.ctypes.data)
        if memory == "vram":
            self.driver.call("cuMemAlloc_v2", ctypes.byref(self.address), self.size)
        elif memory == "pinned":
            self.driver.call("cuMemHostRegister_v2", self.host, self.size, PIN_PORTABLE_AND_MAPPED)
        self.reset()

        api = nixl_api.load(library)
        self.agent = api.nixl_agent(name, api.nixl_agent_config(backends=["UCX"]))
        self.agent.register_memory([(self.address.value, self.size.value, 0, "")], self.type)

    def pattern(self) -> Any:
        return np.arange(1, self.words.size + 1, dtype=np.uint64).reshape(self.words.shape)

    def describe(self) -> tuple[bytes, int, Any]:
        return self.agent.get_agent_metadata(), self.address.value, self.order

    def reset(self) -> None:
        self.words[self.order] = self.pattern() if self.is_source else 0
        if self.type == "VRAM":
            self.driver.call("cuMemcpyHtoD_v2", self.address, self.host, self.size)
            self.driver.call("cuCtxSynchronize")

    def holds_pattern(self) -> bool:
        if self.type == "VRAM":
            self.driver.call("cuMemcpyDtoH_v2", self.host, self.address, self.size)
        return bool(np.array_equal(self.words[self.order], self.pattern()))

    def prepare(self, peer: str, address: int, memory_type: str) -> Any:
        rows = nixl_api.rows_of(address, np.arange(0, self.size.value, BLOCK_BYTES), BLOCK_BYTES)
        return self.agent.prep_xfer_dlist(peer, rows, memory_type)


def seconds_from_post(agent: Any, request: tuple[Any, ...]) -> float:
    handle = agent.make_prepped_xfer(*request)
    start = time.perf_counter()
    nixl_api.transfer(agent, handle)
    seconds = time.perf_counter() - start
    agent.release_xfer_handle(handle)
    return seconds


def measure(library: str, operation: str, memory: str, mib: int) -> Figures:
    """`memory` is the initiator's: vram, pinned or pageable. The target has VRAM."""
    blocks, is_read = (mib << 20) // BLOCK_BYTES, operation == "READ"
    with Worker("the target", Pool, "target", library, "vram", blocks, is_read) as target:
        pool = Pool("initiator", library, memory, blocks, not is_read)
        metadata, address, order = target.call("describe")
        pool.agent.add_remote_agent(metadata)
        local = pool.prepare("", pool.address.value, pool.type)
        request = (operation, local, pool.order, pool.prepare("target", address, "VRAM"), order)

        seconds_from_post(pool.agent, request)
        pool.reset()
        target.call("reset")
        times = [seconds_from_post(pool.agent, request) for _ in range(TIMED_RUNS)]
        if not (pool.holds_pattern() and target.call("holds_pattern")):
            raise RuntimeError("the two sides differ after the transfer")
    return {"transfer": pool.size.value / statistics.median(times) / 1e9}
