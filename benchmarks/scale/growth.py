"""Workloads that take a size, check each byte, and tell their cost. Each needs a new process."""

import asyncio
import contextlib
import gc
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import kvferry
from benchmarks.runner.machine import resident_bytes
from benchmarks.runner.nixl_api import rows_of
from benchmarks.runner.worker import Worker
from benchmarks.scale import hosts
from benchmarks.scale.hosts import expect_equal, finish, open_agent, source_for, touched_words

PEERS_PER_PROCESS = 48  # SPRAY's sockets then fit the usual hard limit of 4096 files
PEER_WORDS = 64 << 10


@dataclass
class Cost:
    seconds: float = 0
    nbytes: int = 0
    files: int = 0
    dropped: int = 0  # datagrams for which our sockets had no room

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        gc.disable()  # its passes over Python's objects would grow faster than the work
        nbytes, files, start = resident_bytes(), open_files(), time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start
        self.nbytes += resident_bytes() - nbytes
        self.files += open_files() - files
        self.dropped = dropped_datagrams()


def open_files() -> int:
    return len(os.listdir("/proc/self/fd"))


def dropped_datagrams() -> int:
    ours = {os.path.realpath(path).rpartition("/")[2] for path in Path("/proc/self/fd").iterdir()}
    tables = [table.read_text() for table in Path("/proc/net").glob("udp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return sum(int(row[-1]) for row in rows if f"socket:[{row[9]}]" in ours)


def read_from_hub(route: str, metadata: bytes, blocks: kvferry.Blocks) -> None:
    for agent, memory in hosts.served:
        finish(agent.read(memory, agent.add_peer(metadata), blocks), route)
        expect_equal(memory, np.arange(PEER_WORDS, dtype=np.uint64) + 1)


def peers(route: str, count: int, at_once: int | None = None) -> Cost:
    """A hub reads from its peers, by default from all at once, and then each reads from the hub."""
    cost = Cost()
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(Worker("the peers", launch=hosts.LAUNCH))
            for _ in range(0, count, PEERS_PER_PROCESS)
        ]
        worker_of_peer = [workers[i % len(workers)] for i in range(count)]
        for i, worker in enumerate(worker_of_peer):
            worker.ask(hosts.serve, f"peer {i}", route, PEER_WORDS)
        hub = stack.enter_context(open_agent("hub", route))
        words = np.arange(PEER_WORDS, dtype=np.uint64)
        offered, arrived = words + 1, touched_words(count * PEER_WORDS).reshape(count, -1)
        hub.register(offered, arrived)
        others = [worker.answer() for worker in worker_of_peer]
        with cost.counting():
            running: list[kvferry.Request] = []
            for row, (metadata, address) in zip(arrived, others, strict=True):
                if len(running) == at_once:
                    finish(running.pop(0), route)
                theirs = kvferry.Blocks([(address, row.nbytes, 0)])
                running.append(hub.read(row, hub.add_peer(metadata), theirs))
            while running:
                finish(running.pop(), route)
            for worker in workers:
                worker.call(read_from_hub, route, hub.metadata(), kvferry.Blocks.of(offered))
        expect_equal(arrived, words)
    return cost


def registrations(route: str, count: int) -> Cost:
    """Each is made and ended by a call of its own, and one request reads from all."""
    cost = Cost()
    with open_agent("owner", route) as owner, open_agent("reader", route) as reader:
        memory, arrived = np.arange(2 * count, dtype=np.uint64), touched_words(count)
        order = np.random.default_rng(1).permutation(count).astype(np.uint64)
        regions = [memory[2 * int(i) :][:1] for i in order]
        theirs = kvferry.Blocks(rows_of(memory.ctypes.data, 16 * order, 8))
        ours = kvferry.Blocks.of(arrived, block_bytes=8)
        reader.register(arrived)
        with cost.counting():
            held = [owner.register(region) for region in regions]
            finish(reader.read(ours, reader.add_peer(owner.metadata()), theirs), route)
        start = time.perf_counter()
        for registration in held:
            registration.close()
        cost.seconds += time.perf_counter() - start
        expect_equal(arrived, 2 * order)
    return cost


def requests(route: str, count: int) -> Cost:
    """All are posted before a peer may answer the first."""
    cost, words = Cost(), 128
    with open_agent("reader", route) as agent, source_for(agent, route, count * words) as source:
        arrived = touched_words(count * words).reshape(count, words)
        agent.register(arrived)
        parts = [
            (row, source.blocks([i * row.nbytes], row.nbytes)) for i, row in enumerate(arrived)
        ]
        finish(agent.read(parts[0][0], source.peer, parts[0][1]), route)
        with cost.counting():
            with source.frozen():
                running = [agent.read(row, source.peer, blocks) for row, blocks in parts]
            for request in running:
                finish(request, route)
        expect_equal(arrived.ravel(), np.arange(count * words, dtype=np.uint64))
    return cost


def awaits(route: str, count: int) -> Cost:
    """While that many tasks await a frozen peer, a tenth as many READs of another are awaited."""
    cost, words = Cost(), 8 << 10

    async def run(agent: kvferry.Agent, frozen: hosts.Source, healthy: hosts.Source) -> None:
        arrived = touched_words(words + count)
        agent.register(arrived)
        with frozen.frozen():
            parts = [(arrived[words + i :][:1], frozen.blocks([8], 8)) for i in range(count)]
            waiting = asyncio.gather(*(agent.read(ours, frozen.peer, at) for ours, at in parts))
            await asyncio.sleep(0.1)
            with cost.counting():
                for _ in range(count // 10):
                    await agent.read(arrived[:words], healthy.peer, healthy.blocks([0], 8 * words))
        await waiting
        expect_equal(arrived[:words], np.arange(words, dtype=np.uint64))
        expect_equal(arrived[words:], 1)

    with (
        open_agent("reader", route) as agent,
        source_for(agent, route, words) as frozen,
        source_for(agent, route, words, "healthy") as healthy,
    ):
        asyncio.run(run(agent, frozen, healthy))
    return cost


def announcements(route: str, count: int) -> Cost:
    """Overlapping buffers are registered, announced by partial metadata, read and deregistered."""
    cost = Cost()
    with open_agent("owner", route) as owner, open_agent("reader", route) as reader:
        memory, arrived = np.arange(2 * count, dtype=np.uint64), touched_words(count)
        reader.register(arrived)
        with cost.counting():
            for i in range(count):
                with owner.register(memory[i:][:count]) as registration:
                    peer = reader.add_peer(owner.metadata(registration))
                    theirs = kvferry.Blocks.of(memory[i:][:1])
                    finish(reader.read(arrived[i:][:1], peer, theirs), route)
        expect_equal(arrived, memory[:count])
    return cost


def descriptors(route: str, count: int) -> Cost:
    """The list is scrambled, so hardly any of it can be kept as strides. A hundredth is read."""
    cost, random = Cost(), np.random.default_rng(1)
    with open_agent("reader", route) as agent, source_for(agent, route, count) as source:
        order = random.integers(count, size=count, dtype=np.uint64)
        blocks, picked = source.blocks(8 * order, 8), random.integers(count, size=count // 100)
        arrived = touched_words(len(picked))
        agent.register(arrived)
        ours = agent.prepare(kvferry.Blocks.of(arrived, block_bytes=8))
        with cost.counting():
            theirs = agent.prepare(blocks, peer=source.peer)
            finish(ours.read(np.arange(len(picked)), theirs, picked), route)
        expect_equal(arrived, order[picked])
    return cost


# The largest size of each, and the routes on which it differs.
WORKLOADS: dict[str, tuple[Callable[[str, int], Cost], int, list[str]]] = {
    "peers": (peers, 256, ["host", *hosts.NETWORK_ROUTES]),
    "registrations": (registrations, 100_000, ["host", *hosts.NETWORK_ROUTES]),
    "requests": (requests, 10_000, hosts.ALL_ROUTES),
    "awaits": (awaits, 10_000, ["host", "tcp"]),
    "announcements": (announcements, 20_000, ["host"]),
    "descriptors": (descriptors, 10_000_000, ["tcp", "posix"]),
}
