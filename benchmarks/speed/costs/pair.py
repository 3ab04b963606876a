"""An initiator in this process and a target in another, each with a pool of blocks."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection

import numpy as np
from numpy.typing import NDArray

import kvferry
from routes import Route
from usage import resident_bytes

BLOCK_BYTES = 4096
POOL_BLOCKS = 65536


class Side:
    def __init__(self, name: str, route: Route) -> None:
        self.pool = np.ones(POOL_BLOCKS * BLOCK_BYTES, np.uint8)
        self.blocks = kvferry.Blocks.of(self.pool, block_bytes=BLOCK_BYTES)
        self.order = np.random.default_rng(list(name.encode())).permutation(POOL_BLOCKS)
        self._resident_before = resident_bytes()
        self.agent = kvferry.Agent(name, backends=[route.backend])
        self.agent.register(self.pool)

    def agent_bytes(self) -> float:
        return resident_bytes() - self._resident_before


def _serve(pipe: Connection, route: Route) -> None:
    side = Side("target", route)
    pipe.send((side.agent.metadata(), side.blocks, side.order))
    while True:
        try:
            question = pipe.recv()
        except EOFError:
            return
        pipe.send(question(side))


@dataclass
class Pair:
    route: Route
    pipe: Connection
    local: kvferry.PreparedList
    local_order: NDArray[np.int64]
    remote: kvferry.PreparedList
    remote_order: NDArray[np.int64]

    def start(self, operation: str, passes: int = 1) -> kvferry.Request:
        """Moves the whole pool, shuffled, `passes` times in one request."""
        ours, theirs = np.tile(self.local_order, passes), np.tile(self.remote_order, passes)
        move = self.local.read if operation == "READ" else self.local.write
        return move(ours, self.remote, theirs)

    def finish(self, request: kvferry.Request) -> kvferry.Report:
        with request:
            request.wait()
            report = request.report()
        if report.route != self.route.reported_as:
            raise RuntimeError(f"the route was {report.route}: {report.route_reason}")
        return report

    def ask_target(self, question: Callable[[Side], float]) -> float:
        self.pipe.send(question)
        return float(self.pipe.recv())


@contextmanager
def paired(side: Side, route: Route) -> Iterator[Pair]:
    pipe, theirs = multiprocessing.Pipe()
    target = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, route))
    target.start()
    theirs.close()
    with pipe:
        metadata, blocks, order = pipe.recv()
        remote = side.agent.prepare(blocks, peer=side.agent.add_peer(metadata))
        yield Pair(route, pipe, side.agent.prepare(side.blocks), side.order, remote, order)
    target.join()
