"""Agents on each route, here and in other processes."""

import contextlib
import mmap
import os
import resource
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

import kvferry
from benchmarks.runner.nixl_api import rows_of
from benchmarks.runner.process import Launch
from benchmarks.runner.routes import ROUTES
from benchmarks.runner.worker import Worker, run_in_worker

TIMEOUT_S = 300
LAUNCH = Launch(timeout_s=4 * TIMEOUT_S)
NETWORK_ROUTES = ["tcp", "ucx", "spray"]
ALL_ROUTES = ["host", *NETWORK_ROUTES, "posix"]

Result = TypeVar("Result")
Words = NDArray[np.uint64]


def open_agent(name: str, route: str) -> kvferry.Agent:
    """Changes this process's settings and limits, so it belongs in a worker."""
    os.environ.update(ROUTES[route].environment)
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    return kvferry.Agent(name, backends=[ROUTES[route].backend], stall_timeout=TIMEOUT_S)


def finish(request: kvferry.Request, route: str) -> None:
    request.wait(TIMEOUT_S)
    report = request.report()
    ROUTES[route].check(report.route, report.route_reason)


def expect_equal(got: Words, wanted: Words | int) -> None:
    if not np.all(got == wanted):
        raise RuntimeError("wrong bytes have arrived")


def in_new_process(function: Callable[..., Result], *arguments: object) -> Result:
    return run_in_worker(function, *arguments, launch=LAUNCH)


served: list[tuple[kvferry.Agent, Words]] = []


def serve(name: str, route: str, words: int) -> tuple[bytes, int]:
    """Opens an agent whose word N holds N. Returns its metadata and address."""
    agent, memory = open_agent(name, route), np.arange(words, dtype=np.uint64)
    agent.register(memory)
    served.append((agent, memory))
    return agent.metadata(), memory.ctypes.data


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
        """Stops the peer's process meanwhile. Does nothing for a file."""
        if self.process:
            os.kill(self.process, signal.SIGSTOP)
            os.waitid(os.P_PID, self.process, os.WSTOPPED)
        try:
            yield
        finally:
            if self.process:
                os.kill(self.process, signal.SIGCONT)


@contextlib.contextmanager
def source_for(
    agent: kvferry.Agent, route: str, words: int, name: str = "source"
) -> Iterator[Source]:
    if route == "posix":
        with open(os.memfd_create("source"), "wb", buffering=0) as file:
            np.arange(words, dtype=np.uint64).tofile(file)
            with agent.register_file(file) as stored:
                yield Source(agent.name, 0, stored.id, None)
        return
    with Worker("the source", launch=LAUNCH) as worker:
        metadata, address = worker.call(serve, name, route, words)
        yield Source(agent.add_peer(metadata), address, 0, worker.pid)


def touched_words(count: int) -> Words:
    """Zeros that are resident already, so that they do not count as growth."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    return np.frombuffer(mmap.mmap(-1, 8 * count, flags=flags), np.uint64)
