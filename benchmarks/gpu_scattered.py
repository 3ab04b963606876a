"""Times gpu_transfer's workload through whichever module has NIXL's interface.

Usage: gpu_scattered.py MODULE READ|WRITE vram|pinned|pageable MIB. The target has VRAM.
"""

import ctypes
import importlib
import multiprocessing
import os
import statistics
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from gpu_driver import Driver

BLOCK_BYTES = 32 << 10
BLOCK_WORDS = BLOCK_BYTES // 8
TIMED_RUNS = 5
PIN_PORTABLE_AND_MAPPED = 3


class Pool:
    def __init__(self, name: str, module: str, memory: str, blocks: int, is_source: bool) -> None:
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

        api = importlib.import_module(module)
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
        rows = np.zeros((len(self.order), 3), np.uint64)
        rows[:, 0] = np.arange(address, address + self.size.value, BLOCK_BYTES)
        rows[:, 1] = BLOCK_BYTES
        return self.agent.prep_xfer_dlist(peer, rows, memory_type)


def serve(pipe: Connection, module: str, blocks: int, is_source: bool) -> None:
    pool = Pool("target", module, "vram", blocks, is_source)
    while method := pipe.recv():
        pipe.send(getattr(pool, method)())
    os._exit(0)


def seconds_from_post(agent: Any, request: tuple[Any, ...]) -> float:
    handle = agent.make_prepped_xfer(*request)
    start = time.perf_counter()
    state = agent.transfer(handle)
    while state == "PROC":
        state = agent.check_xfer_state(handle)
    seconds = time.perf_counter() - start
    if state != "DONE":
        raise RuntimeError(f"the transfer ended as {state}")
    agent.release_xfer_handle(handle)
    return seconds


def main(module: str, operation: str, memory: str, mib: str) -> None:
    blocks = (int(mib) << 20) // BLOCK_BYTES
    pipe, theirs = multiprocessing.Pipe()
    target = multiprocessing.get_context("spawn").Process(
        target=serve, args=(theirs, module, blocks, operation == "READ"), daemon=True
    )
    target.start()
    theirs.close()

    def ask(method: str) -> Any:
        pipe.send(method)
        return pipe.recv()

    pool = Pool("initiator", module, memory, blocks, operation == "WRITE")
    metadata, address, order = ask("describe")
    pool.agent.add_remote_agent(metadata)
    local = pool.prepare("", pool.address.value, pool.type)
    request = (operation, local, pool.order, pool.prepare("target", address, "VRAM"), order)

    seconds_from_post(pool.agent, request)
    pool.reset()
    ask("reset")
    seconds = statistics.median(seconds_from_post(pool.agent, request) for _ in range(TIMED_RUNS))
    if not (pool.holds_pattern() and ask("holds_pattern")):
        raise RuntimeError("the two sides differ after the transfer")
    print("transfer", pool.size.value / seconds / 1e9, flush=True)
    pipe.send(None)
    target.join()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
