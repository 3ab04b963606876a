"""Runs on each host of a transfer: a pool of blocks that it sends from, or receives into."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

from benchmarks.fabric.endpoints import BLOCK_BYTES, Move, PoolInfo, open_endpoint
from benchmarks.runner.suite import Engine

WORDS = BLOCK_BYTES // 8
CHECK_BLOCKS = 16


def _contents(host: str, blocks: int) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """A sender's block N is the first array XOR entry N of the second, so no two words agree."""
    words = np.random.default_rng(list(host.encode())).bit_generator.random_raw(WORDS + blocks)
    return words[:WORDS], words[WORDS:, None]


@contextmanager
def _ahead_of_other_threads() -> Iterator[None]:
    """Keeps the first hosts' traffic from taking the cores, which would delay the other posts.

    It works only for root. The report shows how far apart the starts were.
    """
    with suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(1))
    try:
        yield
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


class PoolHost:
    def __init__(self, name: str, engine: Engine, blocks: int, is_sender: bool) -> None:
        self._pool = np.full((blocks, WORDS), 0, np.uint64)
        if is_sender:
            np.bitwise_xor(*_contents(name, blocks), out=self._pool)
        self._endpoint = open_endpoint(name, engine, self._pool)

    def info(self) -> PoolInfo:
        return self._endpoint.info

    def add_peer(self, peer: PoolInfo) -> None:
        self._endpoint.add_peer(peer)

    def counters(self) -> dict[str, float]:
        return self._endpoint.counters()

    def move(
        self, moves: list[Move], start: float, deadline: float
    ) -> tuple[float, list[float | None]]:
        """Posts at `start`, on the clock that all hosts share. Returns the start and the ends."""
        with _ahead_of_other_threads():
            time.sleep(max(0, start - time.monotonic()))
            started = time.monotonic()
            requests = [self._endpoint.post(move) for move in moves]
        return started, [self._endpoint.finish(request, deadline) for request in requests]

    def check_and_clear(self, arrivals: list[tuple[str, list[int], list[int]]]) -> None:
        """Each arrival is a sender, its blocks, and ours. All other blocks must be blank."""
        for sender, theirs, ours in arrivals:
            pattern, keys = _contents(sender, max(theirs) + 1)
            for first in range(0, len(ours), CHECK_BLOCKS):
                part = slice(first, first + CHECK_BLOCKS)
                self._pool[ours[part]] ^= pattern ^ keys[theirs[part]]
        wrong = np.flatnonzero(self._pool.max(axis=1))
        if len(wrong):
            raise ValueError(f"{len(wrong)} blocks hold wrong bytes, the first being {wrong[0]}")
