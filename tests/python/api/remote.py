"""A peer in a process of its own, and the routes to it."""

import multiprocessing
import os
import signal
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest

import kvferry

POOL_BYTES = 4 << 20
TIMEOUT_S = 30


class Route(NamedTuple):
    backend: str
    name: str


ROUTES = {
    "host": Route("TCP", "shared_memory"),
    "tcp": Route("TCP", "relay"),
    "ucx": Route("UCX", "relay"),
}
on_every_route = pytest.mark.parametrize("route", ROUTES, indirect=True)


def pattern():
    """What the remote pool holds at first. No byte is zero."""
    return np.random.default_rng(7).integers(1, 256, POOL_BYTES, np.uint8)


def _serve(pipe, backend):
    pool = pattern()
    agent = kvferry.Agent("remote", backends=[backend])
    registration = agent.register(pool)
    calls = {
        "contents": pool.copy,
        "deregister": registration.close,
        "receive": agent.receive,
        "add_peer": agent.add_peer,
        "notify": agent.notify,
    }
    pipe.send((agent.metadata(), pool.ctypes.data))
    while True:
        name, *arguments = pipe.recv()
        pipe.send(calls[name](*arguments))


class Remote:
    def __init__(self, backend):
        self._pipe, theirs = multiprocessing.Pipe()
        spawn = multiprocessing.get_context("spawn")
        self._process = spawn.Process(target=_serve, args=(theirs, backend), daemon=True)
        self._process.start()
        self.pid = self._process.pid
        theirs.close()
        self.metadata, self.address = self._pipe.recv()

    def call(self, *name_and_arguments):
        self._pipe.send(name_and_arguments)
        return self._pipe.recv()

    def span(self, offset=0, length=POOL_BYTES):
        return kvferry.Blocks([(self.address + offset, length, 0)])

    def blocks(self, size):
        return kvferry.Blocks([(self.address, size, 0, size, POOL_BYTES // size)])

    def pause(self):
        """Requests to a paused peer stay unfinished."""
        os.kill(self._process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED)

    def resume(self):
        os.kill(self._process.pid, signal.SIGCONT)

    @contextmanager
    def paused(self):
        self.pause()
        try:
            yield
        finally:
            self.resume()

    def kill(self):
        self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self._pipe.close()
