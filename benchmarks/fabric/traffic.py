"""Moves scattered blocks between several hosts at once, and checks every byte afterwards."""

import random
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from benchmarks.fabric.endpoints import BLOCK_BYTES, Move
from benchmarks.fabric.hosts import start_host
from benchmarks.fabric.network import Fabric
from benchmarks.fabric.pool_host import PoolHost
from benchmarks.runner.process import BenchError
from benchmarks.runner.suite import Engine
from benchmarks.runner.worker import Worker

# Long enough for every initiator to have received its moves, and to be asleep again.
LEAD_S = 0.01
WARM_UP_BYTES = 2 << 20
WARM_UP_TIMEOUT_S = 30

Flow = tuple[str, str]
"""The host that data leaves, and the one that it reaches."""


@dataclass(frozen=True)
class Interruption:
    after_s: float
    action: Callable[[], None]


@dataclass(frozen=True)
class Round:
    seconds: float | None
    """From the first post to the last end; None if a request stalled."""
    skew_s: float
    """From the first initiator's start to the last one's."""


def hosts_of(flows: list[Flow]) -> list[str]:
    return sorted({host for flow in flows for host in flow})


class Traffic:
    def __init__(
        self, hosts: dict[str, Worker], blocks: dict[str, int], flows: list[Flow], operation: str
    ) -> None:
        self._hosts = hosts
        self._blocks = blocks
        self._flows = flows
        self._operation = operation
        self._random = random.Random(1)
        for sender, receiver in flows:
            initiator, target = self._by_role(sender, receiver)
            hosts[initiator].call("add_peer", hosts[target].call("info"))

    def _by_role(self, sender: str, receiver: str) -> tuple[str, str]:
        return (receiver, sender) if self._operation == "READ" else (sender, receiver)

    def _pick(self, flow_bytes: int) -> list[dict[str, list[int]]]:
        """For each flow, the blocks of its two hosts."""
        count = flow_bytes // BLOCK_BYTES
        free = {host: self._random.sample(range(n), n) for host, n in self._blocks.items()}
        return [
            {host: [free[host].pop() for _ in range(count)] for host in flow}
            for flow in self._flows
        ]

    def run(
        self, flow_bytes: int, timeout_s: float, interruption: Interruption | None = None
    ) -> Round:
        """One request for each flow. After a stall the pools are spoilt for further rounds."""
        moves, arrivals = defaultdict(list), defaultdict(list)
        for (sender, receiver), picks in zip(self._flows, self._pick(flow_bytes), strict=True):
            initiator, target = self._by_role(sender, receiver)
            moves[initiator].append(Move(self._operation, target, picks[initiator], picks[target]))
            arrivals[receiver].append((sender, picks[sender], picks[receiver]))

        start = time.monotonic() + LEAD_S
        for host in moves:
            self._hosts[host].ask("move", moves[host], start, start + timeout_s)
        if interruption:
            time.sleep(max(0, start + interruption.after_s - time.monotonic()))
            interruption.action()
        answers = [self._hosts[host].answer() for host in moves]
        starts = [started for started, _ in answers]
        ends = [end for _, host_ends in answers for end in host_ends]
        skew = max(starts) - min(starts)
        if None in ends:
            return Round(None, skew)

        for host in arrivals:
            self._hosts[host].ask("check_and_clear", arrivals[host])
        for host in arrivals:
            self._hosts[host].answer()
        return Round(max(ends) - min(starts), skew)

    def counter(self, name: str) -> float | None:
        """A Prometheus series summed over the hosts, or None if no host has it."""
        scrapes = [host.call("counters") for host in self._hosts.values()]
        values = [scrape[name] for scrape in scrapes if name in scrape]
        return sum(values) if values else None


@contextmanager
def start_traffic(
    fabric: Fabric,
    engine: Engine,
    flows: list[Flow],
    operation: str,
    flow_bytes: int,
    python: str = sys.executable,
) -> Iterator[Traffic]:
    """Starts an agent on each host, with twice the blocks that a round needs, and connects them."""
    flow_counts = Counter(host for flow in flows for host in flow)
    blocks = {host: 2 * count * flow_bytes // BLOCK_BYTES for host, count in flow_counts.items()}
    senders = {sender for sender, _ in flows}
    with ExitStack() as stack:
        hosts = {}
        for host, count in blocks.items():
            worker = start_host(
                fabric, host, PoolHost, engine, count, host in senders, python=python
            )
            hosts[host] = stack.enter_context(worker)
        traffic = Traffic(hosts, blocks, flows, operation)
        for _ in range(2):
            if traffic.run(min(flow_bytes, WARM_UP_BYTES), WARM_UP_TIMEOUT_S).seconds is None:
                raise BenchError(f"{engine.label} stalled on a healthy fabric")
        yield traffic
