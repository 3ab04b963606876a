"""The parts of the GPU suite. gpu_transfer repeats each measurement, and gives its median."""

import argparse
import ctypes.util
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.gpu.driver import Driver
from benchmarks.runner.process import BenchError, Figures, Launch, Program
from benchmarks.runner.report import rounded
from benchmarks.runner.results import Samples
from benchmarks.runner.suite import OPERATIONS, Options, Part, Suite, Table
from benchmarks.runner.targets import Target
from benchmarks.runner.worker import run_in_worker

REQUEST_MIB, FAKE_REQUEST_MIB = 1024, 4
NIXL_TIMEOUT_S = 30
SAME_HOST = {"KVFERRY_SAME_HOST": "1"}
OVER_TCP = {"KVFERRY_SAME_HOST": "0", "UCX_TLS": "tcp,cuda_copy"}
BASELINES = {
    "contiguous": "one contiguous copy",
    "each_block": "an asynchronous copy for each block",
    "host": "host memory over TCP",
}


class Gpu:
    """Runs gpu_transfer on the first GPU, and says so in the samples."""

    def __init__(self, options: Options, samples: Samples) -> None:
        self.options, self.driver = options, Driver()
        self.mib = FAKE_REQUEST_MIB if self.driver.is_fake else REQUEST_MIB // options.shrink
        samples.machine = f"{self.driver.name()}, with {samples.machine}"
        samples.notes.append(f"A request is {self.mib} MiB of shuffled 32 KiB blocks.")
        if self.driver.is_fake:
            samples.trial = "it ran on the fake CUDA driver"

    def run(self, plan: str, route: str, environment: dict[str, str], *extra: str) -> Figures:
        if self.options.library_path:
            environment = environment | {"LD_LIBRARY_PATH": self.options.library_path}
        command = self.options.programs / "gpu_transfer", *plan.split(), self.mib, *extra
        figures = Program(*command, launch=Launch(environment)).run()
        if (taken := figures.pop("route")) != route:
            raise BenchError(f"{plan} took the route {taken}, not {route}")
        return figures


@dataclass(frozen=True)
class Transfer:
    """Between the initiator's `memory` and the VRAM of another process."""

    title: str
    memory: str
    route: str
    operations: tuple[str, ...]
    min_times: dict[str, float] = field(default_factory=dict)
    """By baseline."""

    def _measure_kvferry(self, gpu: Gpu, operation: str) -> Figures:
        if self.route != "relay":
            plan = f"UCX {operation} {self.memory} vram"
            return gpu.run(plan, self.route, SAME_HOST, "baselines")
        host = gpu.run(f"TCP {operation} pageable pageable", self.route, OVER_TCP)
        figures = gpu.run(f"TCP {operation} {self.memory} vram", self.route, OVER_TCP)
        return figures | {"host": host["transfer"]}

    def _measure_nixl(self, gpu: Gpu, operation: str) -> Figures:
        from benchmarks.gpu import scattered  # Only this needs numpy.

        launch = Launch(OVER_TCP if self.route == "relay" else SAME_HOST, timeout_s=NIXL_TIMEOUT_S)
        options = gpu.options
        arguments = options.nixl_library, operation, self.memory, gpu.mib
        return run_in_worker(scattered.measure, *arguments, python=options.nixl, launch=launch)

    def measure(self, options: Options, samples: Samples) -> None:
        def take_turn(engine: str, operation: str) -> Figures:
            if engine == "kvferry":
                return self._measure_kvferry(gpu, operation)
            try:
                return self._measure_nixl(gpu, operation)
            except BenchError as error:
                samples.notes.append(f"NIXL's {operation}: SKIPPED, since it failed: {error}")
                return {}

        gpu = Gpu(options, samples)
        if not options.nixl:
            samples.notes.append("NIXL: SKIPPED, since --nixl was not given.")
        engines = ["kvferry", "nixl"] if options.nixl else ["kvferry"]
        samples.take_turns(engines, self.operations, take_turn, options.rounds)

    def tables(self, samples: Samples) -> Iterator[Table]:
        labels = {"transfer": "kvferry", "with_making": "kvferry, with creating the request"}
        labels |= {name: f"Baseline: {label}" for name, label in BASELINES.items()}
        rows = [("kvferry", *each) for each in labels.items()] + [("nixl", "transfer", "NIXL")]
        table = [[f"{self.title}, GB/s", *self.operations]]
        for engine, figure, label in rows:
            values = [samples.medians(engine, each).get(figure) for each in self.operations]
            if any(values):
                table.append([label, *map(rounded, values)])
        yield table

    def targets(self, samples: Samples) -> Iterator[Target]:
        for operation in self.operations:
            got = samples.medians("kvferry", operation)
            for baseline, limit in self.min_times.items():
                name = f"{operation}: times {BASELINES[baseline]}"
                yield Target(name, got["transfer"] / got[baseline], "x", limit, at_least=True)


TRANSFERS = {
    "ipc": Transfer(
        "VRAM to VRAM", "vram", "cuda_ipc", OPERATIONS, {"contiguous": 0.7, "each_block": 10}
    ),
    "pinned": Transfer(
        "VRAM to pinned DRAM", "pinned", "cuda_ipc", ("READ",), {"contiguous": 0.85}
    ),
    "pageable": Transfer("VRAM to pageable DRAM", "pageable", "shared_memory", ("READ",)),
    "tcp": Transfer("VRAM to VRAM over TCP", "vram", "relay", OPERATIONS, {"host": 0.85}),
}


def find_cublas() -> str | None:
    """The one that was installed with torch, else the system's."""
    for folder in sys.path:
        for library in sorted(Path(folder).glob("nvidia/*/lib/libcublas.so.*")):
            return str(library)
    return ctypes.util.find_library("cublas")


def measure_beside_load(options: Options, samples: Samples) -> None:
    gpu = Gpu(options, samples)
    cublas = "unused" if gpu.driver.is_fake else find_cublas()
    if cublas is None:
        samples.notes.append("SKIPPED, since cuBLAS was not found.")
        return
    load = "fills of memory" if gpu.driver.is_fake else "8192-square bf16 multiplies"
    samples.notes.append(f"READ follows READ, VRAM to VRAM, beside {load} in the reading process.")

    def take_turn(_: str, sms: str) -> Figures:
        environment = SAME_HOST | {"KVFERRY_GPU_SMS": sms}
        return gpu.run("UCX READ vram vram", "cuda_ipc", environment, "beside", cublas)

    counts = {max(1, gpu.driver.sm_count() // share) for share in (16, 8, 4, 2, 1)}
    samples.take_turns(["kvferry"], map(str, sorted(counts)), take_turn, options.rounds)


def beside_load_tables(samples: Samples) -> Iterator[Table]:
    table = [["KVFERRY_GPU_SMS", "GB/s alone", "GB/s beside", "The load's time, of that alone"]]
    for sms in samples.values.get("kvferry", {}):
        got = samples.medians("kvferry", sms)
        table.append([sms, *map(rounded, (got["transfer"], got["beside_load"], got["slowdown"]))])
    yield table


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(nixl=None)
    parser.add_argument("--library-path", help="LD_LIBRARY_PATH for gpu_transfer alone")
    parser.add_argument(
        "--nixl-library",
        choices=["nixl", "kvferry"],
        default="nixl",
        help="whose version of NIXL's interface the --nixl Python imports",
    )


SUITE = Suite(
    {
        **{
            name: Part(each.measure, each.tables, each.targets, rounds=1)
            for name, each in TRANSFERS.items()
        },
        "beside-load": Part(measure_beside_load, beside_load_tables, rounds=1),
    },
    add_options=add_options,
)
