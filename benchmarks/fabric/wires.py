"""SPRAY's UDP and AF_XDP wires on a cable that only the CPUs limit: packets and CPU time."""

import time
from collections.abc import Iterator

from benchmarks.fabric.endpoints import BLOCK_BYTES
from benchmarks.fabric.engines import ENGINES, USABLE
from benchmarks.fabric.hosts import start_host
from benchmarks.fabric.links import WARM_UPS, Mover
from benchmarks.fabric.network import FAR, NEAR, build_fast_cable
from benchmarks.runner.process import Figures
from benchmarks.runner.report import rounded
from benchmarks.runner.results import Samples
from benchmarks.runner.suite import MIB, Options, Table

REQUEST_BYTES = 128 * MIB
TIMED = 4
MTUS = {f"MTU {mtu}": mtu for mtu in (1500, 9000)}
OFFLOADED = "UDP, batches cross whole"
WIRES = {"UDP": "swift", OFFLOADED: "swift", "AF_XDP": "xdp"}


class MeteredHost(Mover):
    def cpu_seconds(self) -> float:
        return time.process_time()


def measure(options: Options, samples: Samples) -> None:
    blocks = list(range(max(REQUEST_BYTES // options.shrink // BLOCK_BYTES, 1)))
    size = TIMED * len(blocks) * BLOCK_BYTES

    def take_turn(name: str, case: str) -> Figures:
        engine = ENGINES[WIRES[name]]
        with (
            build_fast_cable(MTUS[case], segments=name != OFFLOADED) as fabric,
            start_host(fabric, NEAR, MeteredHost, engine, len(blocks), True) as near,
            start_host(fabric, FAR, MeteredHost, engine, len(blocks), False) as far,
        ):
            near.call("add_peer", far.call("info"))
            for _ in range(WARM_UPS):
                near.call("time_move", "WRITE", blocks)
            _, packets_before = fabric.sent(NEAR)
            cpu_before = [host.call("cpu_seconds") for host in (near, far)]
            seconds = sum(near.call("time_move", "WRITE", blocks) for _ in range(TIMED))
            cpu = [host.call("cpu_seconds") for host in (near, far)]
            _, packets = fabric.sent(NEAR)
            far.call("check_and_clear", [(NEAR, blocks, blocks)])
        return {
            "Gbit/s": 8e-9 * size / seconds,
            "Thousand packets/s": 1e-3 * (packets - packets_before) / seconds,
            "Sender's CPU, ns/byte": 1e9 * (cpu[0] - cpu_before[0]) / size,
            "Receiver's CPU, ns/byte": 1e9 * (cpu[1] - cpu_before[1]) / size,
        }

    names = [name for name, engine in WIRES.items() if engine in USABLE]
    samples.take_turns(names, MTUS, take_turn, options.rounds)


def tables(samples: Samples) -> Iterator[Table]:
    rows = {
        f"{case}, {name}": samples.medians(name, case) for case in MTUS for name in samples.values
    }
    heading = ["WRITE", *next(iter(rows.values()))]
    yield [heading, *([label, *map(rounded, row.values())] for label, row in rows.items())]
