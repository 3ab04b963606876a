"""What an agent costs: the time of a post, lazy polling, idle CPU and memory."""

import math
import time
from statistics import median
from typing import Any

import numpy as np

import kvferry
from benchmarks.runner.machine import idle_share, resident_bytes
from benchmarks.runner.process import Figures
from benchmarks.runner.results import Samples
from benchmarks.runner.routes import Route
from benchmarks.runner.suite import OPERATIONS
from benchmarks.runner.worker import Worker

BLOCK_BYTES = 4096
POOL_BLOCKS = 65536
ROUNDS = 5
LAZY_POLL_S = 0.020
# So long that noticing the end one poll late costs at most 4%.
LONG_REQUEST_S = 0.5


class Side:
    def __init__(self, name: str, route: Route) -> None:
        self.pool = np.ones(POOL_BLOCKS * BLOCK_BYTES, np.uint8)
        self.blocks = kvferry.Blocks.of(self.pool, block_bytes=BLOCK_BYTES)
        self.order = np.random.default_rng(list(name.encode())).permutation(POOL_BLOCKS)
        self._resident_before = resident_bytes()
        self.agent = kvferry.Agent(name, backends=[route.backend])
        self.agent.register(self.pool)

    def describe(self) -> tuple[bytes, kvferry.Blocks, Any]:
        return self.agent.metadata(), self.blocks, self.order

    def agent_bytes(self) -> float:
        return resident_bytes() - self._resident_before


class Requests:
    """From a side in this process to the one in `target`."""

    def __init__(self, side: Side, target: Worker, route: Route) -> None:
        metadata, blocks, self._remote_order = target.call("describe")
        self._remote = side.agent.prepare(blocks, peer=side.agent.add_peer(metadata))
        self._local, self._local_order = side.agent.prepare(side.blocks), side.order
        self._route = route

    def start(self, operation: str, passes: int = 1) -> kvferry.Request:
        """Moves the whole pool, shuffled, `passes` times in one request."""
        ours, theirs = np.tile(self._local_order, passes), np.tile(self._remote_order, passes)
        move = self._local.read if operation == "READ" else self._local.write
        return move(ours, self._remote, theirs)

    def finish(self, request: kvferry.Request) -> kvferry.Report:
        with request:
            request.wait()
            report = request.report()
        self._route.check(report.route, report.route_reason)
        return report


def footprint(route: Route) -> Figures:
    """The CPU that an idle agent uses, and the memory that one with a peer needs."""
    side = Side("initiator", route)
    figures = {"idle_alone": idle_share()}
    with Worker("the target", Side, "target", route) as target:
        requests = Requests(side, target, route)
        for operation in OPERATIONS:
            requests.finish(requests.start(operation))
        figures["bytes_initiator"] = side.agent_bytes()
        figures["bytes_target"] = target.call("agent_bytes")
        target.ask(idle_share)
        figures["idle_initiator"] = idle_share()
        figures["idle_target"] = target.answer()
    return figures


def _polled_bandwidth(requests: Requests, passes: int, interval_s: float) -> tuple[float, float]:
    """GB/s by the request's own clock, and by the caller's."""
    request = requests.start("READ", passes)
    while not request.done():
        if interval_s:
            time.sleep(interval_s)
    noticed_ns = time.monotonic_ns()
    report = requests.finish(request)
    return report.nbytes / report.transfer_ns, report.nbytes / (noticed_ns - report.start_ns)


def _post_and_transfer_ns(requests: Requests) -> tuple[float, float]:
    """The medians of the operation whose post takes the larger share."""
    reports = [requests.finish(requests.start(op)) for op in OPERATIONS * ROUNDS]
    times = [
        (median(each.post_ns for each in same), median(each.transfer_ns for each in same))
        for same in (reports[::2], reports[1::2])
    ]
    return max(times, key=lambda pair: pair[0] / pair[1])


def pacing(route: Route) -> Figures:
    """How long posting takes, and whether bandwidth depends on how often the caller polls."""
    with Worker("the target", Side, "target", route) as target:
        requests = Requests(Side("initiator", route), target, route)
        requests.finish(requests.start("READ"))  # Connects.
        post_ns, transfer_ns = _post_and_transfer_ns(requests)
        passes = math.ceil(LONG_REQUEST_S * 1e9 / transfer_ns)

        def take_turn(poller: str, _: str) -> Figures:
            own, wall = _polled_bandwidth(requests, passes, LAZY_POLL_S if poller == "lazy" else 0)
            return {f"{poller}_request_GBps": own, f"{poller}_wall_GBps": wall}

        samples = Samples()
        samples.take_turns(("tight", "lazy"), ["READ"], take_turn, ROUNDS)
    figures = {"post_s": post_ns / 1e9, "transfer_s": transfer_ns / 1e9}
    return figures | samples.medians("tight", "READ") | samples.medians("lazy", "READ")
