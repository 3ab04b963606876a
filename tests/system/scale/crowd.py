"""A hub with few descriptors, and many peers on its host."""

import contextlib
import os
import resource

import numpy as np

import kvferry
from benchmarks.runner.worker import Worker
from benchmarks.scale import hosts

WORDS = 1 << 20  # enough for a stripe on each of four workers
PEERS_PER_PROCESS = 64

agents = []


def serve(first, cpus):
    """Opens agents that share their memory. Returns its address, and their metadata."""
    os.environ["KVFERRY_CPUS"] = str(cpus)
    memory = np.arange(WORDS, dtype=np.uint64)
    for number in range(first, first + PEERS_PER_PROCESS):
        agent = hosts.open_agent(f"peer {number}", "host")
        agents.append((agent, memory, agent.register(memory)))
    return memory.ctypes.data, [agent.metadata() for agent, _, _ in agents]


def read_from_hub(metadata, blocks):
    for agent, memory, _ in agents:
        hosts.finish(agent.read(memory, agent.add_peer(metadata), blocks), "host")


def exchange_with_all(count, cpus, max_files):
    """The hub reads from each peer, and each from the hub. Returns how many peers it has."""
    os.environ["KVFERRY_CPUS"] = str(cpus)
    with contextlib.ExitStack() as stack:
        firsts = range(0, count, PEERS_PER_PROCESS)
        workers = [stack.enter_context(Worker("peers", launch=hosts.LAUNCH)) for _ in firsts]
        for worker, first in zip(workers, firsts, strict=True):
            worker.ask(serve, first, cpus)
        hub = stack.enter_context(hosts.open_agent("hub", "host"))
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
        memory, peers = np.zeros(WORDS, np.uint64), set()
        hub.register(memory)
        for worker in workers:
            address, blobs = worker.answer()
            for blob in blobs:
                memory[:] = 0
                peers.add(peer := hub.add_peer(blob))
                theirs = kvferry.Blocks([(address, memory.nbytes, 0)])
                hosts.finish(hub.read(memory, peer, theirs), "host")
                hosts.expect_equal(memory, np.arange(WORDS, dtype=np.uint64))
            worker.call(read_from_hub, hub.metadata(), kvferry.Blocks.of(memory))
        return len(peers)
