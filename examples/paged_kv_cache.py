"""Moves a prompt's paged KV cache, of Llama-3-8B's geometry, from one process to another.

As in an inference server, each side has a pool of blocks, and the prompt's blocks lie scattered
over it. Afterwards every byte of the receiving pool is checked. It runs twice: with ordinary
arrays, which are copied into a shared ring and out of it, and with `kvferry.allocate()`, whose
memory the two processes map and copy once.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import numpy as np
from numpy.typing import NDArray

import kvferry

LAYERS = 32
KV_HEADS = 8
HEAD_SIZE = 128
BLOCK_TOKENS = 16
PLANES = LAYERS * 2  # K and V of each layer
BLOCK_VALUES = BLOCK_TOKENS * KV_HEADS * HEAD_SIZE
BLOCK_BYTES = BLOCK_VALUES * 2
EMPTY = 0xFFFF
MEMORY: dict[str, Callable[[int], memoryview]] = {
    "numpy.empty": lambda nbytes: np.empty(nbytes, np.uint8).data,
    "kvferry.allocate": kvferry.allocate,
}


class PagedCache:
    """A pool with half as many blocks again as the prompt needs, and the prompt's block table."""

    def __init__(self, prompt_blocks: int, memory: str, seed: int) -> None:
        pool_blocks = prompt_blocks + prompt_blocks // 2
        buffer = MEMORY[memory](PLANES * pool_blocks * BLOCK_BYTES)
        # The values stand for the bits of 16-bit floats.
        self.pool = np.frombuffer(buffer, np.uint16).reshape(PLANES, pool_blocks, BLOCK_VALUES)
        self.pool.fill(EMPTY)
        self.table = np.random.default_rng(seed).permutation(pool_blocks)[:prompt_blocks]

    def blocks(self) -> kvferry.Blocks:
        return kvferry.Blocks.of(self.pool, block_bytes=BLOCK_BYTES)

    def prompt_indices(self) -> NDArray[np.int64]:
        """Where the prompt's blocks are among `blocks()`, plane by plane."""
        plane_starts = np.arange(PLANES, dtype=np.int64) * self.pool.shape[1]
        return (plane_starts[:, None] + self.table).ravel()

    def prompt_values(self, plane: int) -> NDArray[np.uint16]:
        shape = (len(self.table), BLOCK_VALUES)
        return np.random.default_rng(plane).integers(0, EMPTY, shape, np.uint16)

    def fill_prompt(self) -> None:
        for plane in range(PLANES):
            self.pool[plane, self.table] = self.prompt_values(plane)

    def holds_only_the_prompt(self) -> bool:
        for plane in range(PLANES):
            expected = np.full_like(self.pool[plane], EMPTY)
            expected[self.table] = self.prompt_values(plane)
            if not np.array_equal(self.pool[plane], expected):
                return False
        return True


def prefill(pipe: Connection, prompt_blocks: int, memory: str) -> None:
    cache = PagedCache(prompt_blocks, memory, seed=1)
    cache.fill_prompt()
    with kvferry.Agent("prefill") as agent, agent.register(cache.pool):
        pipe.send((agent.metadata(), cache.blocks(), cache.prompt_indices()))
        # The agent serves the reads by itself. Stay until the other end of the pipe closes.
        pipe.poll(None)


def decode(pipe: Connection, prompt_blocks: int, memory: str, repeats: int) -> None:
    cache = PagedCache(prompt_blocks, memory, seed=2)
    metadata, remote_blocks, remote_indices = pipe.recv()
    local_indices = cache.prompt_indices()
    seconds = []
    with kvferry.Agent("decode") as agent, agent.register(cache.pool):
        local = agent.prepare(cache.blocks())
        remote = agent.prepare(remote_blocks, peer=agent.add_peer(metadata))
        for _ in range(repeats):
            cache.pool.fill(EMPTY)
            start = time.perf_counter()
            with local.read(local_indices, remote, remote_indices) as request:
                request.wait()
                seconds.append(time.perf_counter() - start)
                report = request.report()
            if not cache.holds_only_the_prompt():
                sys.exit("FAILED: the cache that arrived differs from the one that was sent")

    median = statistics.median(seconds)
    print(
        f"memory: {memory}\n"
        f"cache:  {prompt_blocks * BLOCK_TOKENS} tokens of Llama-3-8B, {report.nbytes >> 20} MiB "
        f"in {len(local_indices)} scattered blocks of {BLOCK_BYTES >> 10} KiB\n"
        f"route:  {report.route} under {report.backend} ({report.route_reason})\n"
        f"speed:  {report.nbytes / median / 1e9:.2f} GB/s, {median * 1e3:.1f} ms "
        f"(median of {repeats})\n"
        "check:  every byte is right\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096, help="each takes 128 KiB")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.tokens < 1 or args.repeats < 1:
        parser.error("--tokens and --repeats must be at least 1")
    prompt_blocks = -(-args.tokens // BLOCK_TOKENS)

    spawn = multiprocessing.get_context("spawn")
    for memory in MEMORY:
        pipe, theirs = multiprocessing.Pipe()
        process = spawn.Process(target=prefill, args=(theirs, prompt_blocks, memory))
        process.start()
        theirs.close()
        with pipe:
            decode(pipe, prompt_blocks, memory, args.repeats)
        process.join()


if __name__ == "__main__":
    # Both ends are on this machine. Leave these two out to reach other hosts.
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    os.environ.setdefault("KVFERRY_TCP_INTERFACES", "lo")
    main()
