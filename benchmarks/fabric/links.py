"""One TCP request between two hosts: over two NICs beside one, and over a long round trip."""

import socket
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.fabric.endpoints import BLOCK_BYTES, Move
from benchmarks.fabric.network import FAR, NEAR, Fabric, build_cables, build_long_cable
from benchmarks.fabric.pool_host import PoolHost
from benchmarks.runner.process import BenchError, Figures, Launch
from benchmarks.runner.report import rounded
from benchmarks.runner.results import Samples
from benchmarks.runner.suite import MIB, Engine, Options, Table
from benchmarks.runner.targets import Target
from benchmarks.runner.worker import Worker

TCP = Engine("kvferry", backend="TCP")
TIMEOUT_S = 30
WARM_UPS, TIMED = 2, 3

NIC_BYTES = 32 * MIB
ONE_NIC = "One NIC"
SUBNETS = {ONE_NIC: [1], "Two NICs": [1, 2], "Two NICs on one subnet": [1, 1]}
MIN_TIMES_ONE_NIC = 1.8

LONG_BYTES = 512 * MIB
ROUND_TRIP_US = 20_000
SOCKETS = {f"{count} bare sockets": count for count in (4, 8, 16)}
MIN_PERCENT_OF_SOCKETS = 85


class Mover(PoolHost):
    def time_move(self, operation: str, blocks: list[int]) -> float:
        start = time.monotonic()
        request = self._endpoint.post(Move(operation, FAR, blocks, blocks))
        end = self._endpoint.finish(request, start + TIMEOUT_S)
        if end is None:
            raise BenchError(f"a {operation} took over {TIMEOUT_S} s")
        return end - start


class BareHost:
    """A pool in equal shares, each with a socket and a thread. The far host sends when asked."""

    def __init__(self, size: int, count: int) -> None:
        self._shares = [share.data for share in np.ones((count, size // count), np.uint8)]
        self._threads = ThreadPoolExecutor(count)

    def listen(self) -> int:
        listener = socket.create_server(("", 0))

        def serve() -> None:
            connection, _ = listener.accept()
            while index := connection.recv(1):
                connection.sendall(self._shares[index[0]])

        for _ in self._shares:
            self._threads.submit(serve)
        return int(listener.getsockname()[1])

    def connect(self, address: str, port: int) -> None:
        self._sockets = [socket.create_connection((address, port)) for _ in self._shares]

    def time_move(self) -> float:
        def fetch(index: int) -> int:
            self._sockets[index].sendall(bytes([index]))
            return self._sockets[index].recv_into(self._shares[index], 0, socket.MSG_WAITALL)

        start = time.monotonic()
        if sum(self._threads.map(fetch, range(len(self._shares)))) != sum(map(len, self._shares)):
            raise BenchError("a bare socket ended early")
        return time.monotonic() - start


def _start(fabric: Fabric, host: str, factory: Callable[..., object], *arguments: object) -> Worker:
    environment = {"KVFERRY_SAME_HOST": "0", "KVFERRY_TCP_INTERFACES": "all"}
    return Worker(host, factory, *arguments, launch=Launch(environment, fabric.on(host)))


def _figures(size: int, seconds: list[float]) -> Figures:
    mbit = 8e-6 * size
    return {"Mbit/s": mbit / statistics.median(seconds[WARM_UPS:]), "first": mbit / seconds[0]}


def _time_kvferry(fabric: Fabric, operation: str, size: int) -> Figures:
    blocks, writes = list(range(size // BLOCK_BYTES)), operation == "WRITE"
    with (
        _start(fabric, NEAR, Mover, NEAR, TCP, len(blocks), writes) as near,
        _start(fabric, FAR, PoolHost, FAR, TCP, len(blocks), not writes) as far,
    ):
        near.call("add_peer", far.call("info"))
        seconds = [near.call("time_move", operation, blocks) for _ in range(WARM_UPS + TIMED)]
        receiver, sender = (far, NEAR) if writes else (near, FAR)
        receiver.call("check_and_clear", [(sender, blocks, blocks)])
    return _figures(size, seconds)


def _time_sockets(fabric: Fabric, count: int, size: int) -> Figures:
    with (
        _start(fabric, NEAR, BareHost, size, count) as near,
        _start(fabric, FAR, BareHost, size, count) as far,
    ):
        near.call("connect", "10.0.1.2", far.call("listen"))
        return _figures(size, [near.call("time_move") for _ in range(WARM_UPS + TIMED)])


def _speed(samples: Samples, name: str, case: str) -> float:
    return samples.medians(name, case)["Mbit/s"]


def measure_nics(options: Options, samples: Samples) -> None:
    def take_turn(name: str, operation: str) -> Figures:
        with build_cables(SUBNETS[name]) as fabric:
            return _time_kvferry(fabric, operation, NIC_BYTES // options.shrink)

    samples.take_turns(SUBNETS, options.operations, take_turn, options.rounds)


def nic_targets(samples: Samples) -> Iterator[Target]:
    for name in [name for name in samples.values if name != ONE_NIC]:
        for operation in samples.values[name]:
            times = _speed(samples, name, operation) / _speed(samples, ONE_NIC, operation)
            yield Target(f"{name}, {operation}", times, "x", MIN_TIMES_ONE_NIC, at_least=True)


def measure_long_path(options: Options, samples: Samples) -> None:
    def take_turn(name: str, _case: str) -> Figures:
        with build_long_cable(options.programs / "delay_line", ROUND_TRIP_US) as fabric:
            if name in SOCKETS:
                return _time_sockets(fabric, SOCKETS[name], LONG_BYTES // options.shrink)
            return _time_kvferry(fabric, name, LONG_BYTES // options.shrink)

    samples.take_turns([*SOCKETS, *options.operations], ["20 ms"], take_turn, options.rounds)


def long_path_targets(samples: Samples) -> Iterator[Target]:
    best = max(_speed(samples, name, "20 ms") for name in SOCKETS)
    for name in [name for name in samples.values if name not in SOCKETS]:
        percent = 100 * _speed(samples, name, "20 ms") / best
        label = f"{name}, of the best bare sockets"
        yield Target(label, percent, "%", MIN_PERCENT_OF_SOCKETS, at_least=True)


def tables(samples: Samples) -> Iterator[Table]:
    table = [["One request", "Mbit/s", "The first on new connections"]]
    for name, cases in samples.values.items():
        for case in cases:
            table.append([f"{name}, {case}", *map(rounded, samples.medians(name, case).values())])
    yield table
