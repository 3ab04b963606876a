"""Agents on each route, here and in other processes."""

import contextlib
import mmap
import multiprocessing
import os
import resource
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

import kvferry

PATIENCE = 300
# The backend, and the route that its requests must report.
ROUTES = {
    "host": ("TCP", "shared_memory"),
    "tcp": ("TCP", "relay"),
    "ucx": ("UCX", "relay"),
    "spray": ("SPRAY", "relay"),
    "posix": ("POSIX", "storage"),
}
NETWORK_ROUTES = ["tcp", "ucx", "spray"]
LOOPBACK = {
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp",
    "KVFERRY_UCX_OWN_TCP": "0",  # Or it would be the TCP route again.
    "KVFERRY_TCP_INTERFACES": "lo",
    "KVFERRY_SPRAY_INTERFACES": "lo",
    "KVFERRY_SPRAY_WIRE": "udp",
    "OPENBLAS_NUM_THREADS": "1",
}

Result = TypeVar("Result")
Words = NDArray[np.uint64]


def open_agent(name: str, route: str) -> kvferry.Agent:
    os.environ.update(LOOPBACK, KVFERRY_SAME_HOST="1" if route == "host" else "0")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return kvferry.Agent(name, backends=[ROUTES[route][0]], stall_timeout=PATIENCE)


def finish(request: kvferry.Request, route: str) -> None:
    request.wait(PATIENCE)
    if (taken := request.report().route) != ROUTES[route][1]:
        raise RuntimeError(f"a request took the route {taken}")


def expect_equal(got: Words, wanted: Words | int) -> None:
    if not np.all(got == wanted):
        raise RuntimeError("wrong bytes have arrived")


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with new_process() as process:
        return process.submit(function, *arguments).result()


served: list[tuple[kvferry.Agent, Words]] = []


def serve(name: str, route: str, words: int) -> tuple[bytes, int, int]:
    """Opens an agent whose word N holds N. Returns its metadata, address and process."""
    agent, memory = open_agent(name, route), np.arange(words, dtype=np.uint64)
    agent.register(memory)
    served.append((agent, memory))
    return agent.metadata(), memory.ctypes.data, os.getpid()


@dataclass(frozen=True)
class Source:
    """Somewhere to read from, whose word N holds N: a peer in another process, or a file."""

    peer: str
    address: int
    device: int
    process: int | None

    def blocks(self, offsets: Words | list[int], length: int) -> kvferry.Blocks:
        rows = rows_of(self.address, offsets, length, self.device)
        return kvferry.Blocks(rows, "DRAM" if self.process else "FILE")

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """A file goes on."""
        if self.process:
            os.kill(self.process, signal.SIGSTOP)
            os.waitid(os.P_PID, self.process, os.WSTOPPED)
        try:
            yield
        finally:
            if self.process:
                os.kill(self.process, signal.SIGCONT)


def rows_of(address: int, offsets: Words | list[int], length: int, device: int = 0) -> Words:
    rows = np.empty((len(offsets), 3), np.uint64)
    rows[:] = address, length, device
    rows[:, 0] += np.asarray(offsets, np.uint64)
    return rows


@contextlib.contextmanager
def source_for(agent: kvferry.Agent, route: str, words: int) -> Iterator[Source]:
    if route == "posix":
        with open(os.memfd_create("source"), "wb", buffering=0) as file:
            np.arange(words, dtype=np.uint64).tofile(file)
            with agent.register_file(file) as stored:
                yield Source(agent.name, 0, stored.id, None)
        return
    with new_process() as process:
        metadata, address, pid = process.submit(serve, "source", route, words).result()
        yield Source(agent.add_peer(metadata), address, 0, pid)


def touched_words(count: int) -> Words:
    """Zeros that are resident already, so that they do not count as growth."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    return np.frombuffer(mmap.mmap(-1, 8 * count, flags=flags), np.uint64)
