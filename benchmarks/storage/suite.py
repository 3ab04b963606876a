"""The engines take turns at one file, request by request."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks.runner.process import ROOT, BenchError, Figures, Launch, Program
from benchmarks.runner.report import rounded
from benchmarks.runner.results import Samples
from benchmarks.runner.suite import KIB, MIB, OPERATIONS, Engine, Options, Part, Suite, Table
from benchmarks.runner.targets import Target
from benchmarks.runner.worker import Worker, run_in_worker
from benchmarks.storage import footprint
from benchmarks.storage.requests import FileRequests

FILE_BYTES, REQUEST_BYTES, FOOTPRINT_MIB = 512 * MIB, 128 * MIB, 10 << 10
MAX_DIRECT_BLOCKS = 4096
ENGINES = {
    "kvferry": Engine("kvferry"),
    "nixl": Engine("NIXL, default", "nixl"),
    "nixl-aio": Engine("NIXL, use_aio", "nixl", options={"use_aio": "true"}),
    "nixl-uring": Engine("NIXL, use_uring", "nixl", options={"use_uring": "true"}),
    "pread": Engine("Limit: pread on two threads", "baseline", "calls"),
    "mapped": Engine("Limit: copying from a mapping on two threads", "baseline", "mapped"),
}
# The size of a block, by column. A request has one block in the last, and many in the others.
BLOCK_BYTES = {
    "4 KiB": 4 * KIB,
    "32 KiB": 32 * KIB,
    "256 KiB": 256 * KIB,
    "2 MiB": 2 * MIB,
    (SINGLE := "one 4 KiB block, µs"): 4 * KIB,
}
TIMES_NIXL = 0.95  # for every case, against the best of NIXL's three ways


@contextmanager
def _random_file(folder: str, nbytes: int) -> Iterator[str]:
    if not os.path.isdir(folder):
        raise BenchError(f"--folder {folder} is not a folder")
    with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as file:
        piece = os.urandom(MIB)
        for _ in range(nbytes // MIB):
            file.write(piece)
        os.fsync(file.fileno())
        yield file.name


def _start(engine: Engine, path: str, is_direct: bool, options: Options) -> Program | Worker:
    if engine.library == "baseline":
        return Program(options.programs / "storage_limits", path, engine.backend)
    python = options.python(engine)
    return Worker(engine.label, FileRequests, engine, path, is_direct, python=python)


def measure(is_direct: bool, options: Options, samples: Samples) -> None:
    processes: dict[str, Program | Worker] = {}

    def take_turn(operation: str, column: str, name: str, _: str) -> Figures:
        process, block = processes[name], BLOCK_BYTES[column]
        count = 1 if column == SINGLE else REQUEST_BYTES // options.shrink // block
        count = min(count, MAX_DIRECT_BLOCKS) if is_direct else count
        if isinstance(process, Worker):
            seconds = process.call("run", operation, block, count)
        elif operation == "READ" and column != SINGLE:
            seconds = process.call(f"{block} {count}")["seconds"]
        else:
            return {}
        return {"GB/s": block * count / seconds / 1e9, "us": seconds * 1e6}

    with ExitStack() as stack:
        path = stack.enter_context(_random_file(options.folder, FILE_BYTES // options.shrink))
        for name, engine in options.chosen(ENGINES).items():
            if not (is_direct and engine.library == "baseline"):
                processes[name] = _start(engine, path, is_direct, options)
                stack.push(processes[name])
        # All rounds of a case come together, since each new case prepares and checks its lists.
        for operation in OPERATIONS:
            for column in BLOCK_BYTES:
                turn, case = partial(take_turn, operation, column), f"{operation} {column}"
                samples.take_turns(processes, [case], turn, options.rounds, warm_up=True)


def _times_nixl(samples: Samples, case: str) -> float | None:
    speeds = {name: samples.medians(name, case).get("GB/s", 0) for name in ENGINES}
    best = max(speed for name, speed in speeds.items() if ENGINES[name].library == "nixl")
    return speeds["kvferry"] / best if best and speeds["kvferry"] else None


def tables(title: str, samples: Samples) -> Iterator[Table]:
    table = [[f"{title}, GB/s", *BLOCK_BYTES]]
    for operation in OPERATIONS:
        cases = [f"{operation} {column}" for column in BLOCK_BYTES]
        for name, engine in ENGINES.items():
            got = [samples.medians(name, case) for case in cases]
            if any(got):
                figures = [*(each["GB/s"] for each in got[:-1]), got[-1].get("us")]
                table.append([f"{operation}, {engine.label}", *map(rounded, figures)])
        ratios = [_times_nixl(samples, case) for case in cases]
        if any(ratios):
            table.append([f"{operation}, kvferry, times NIXL's best speed", *map(rounded, ratios)])
    yield table


def targets(samples: Samples) -> Iterator[Target]:
    for case in (f"{operation} {column}" for operation in OPERATIONS for column in BLOCK_BYTES):
        if ratio := _times_nixl(samples, case):
            name = f"{case.removesuffix(', µs')}: times NIXL's best speed"
            yield Target(name, ratio, "x", TIMES_NIXL, at_least=True)


def measure_memory(options: Options, samples: Samples) -> None:
    def take_turn(backend: str, _: str) -> Figures:
        arguments = backend, options.folder, FOOTPRINT_MIB // options.shrink
        return run_in_worker(footprint.measure, *arguments, launch=Launch(timeout_s=3600))

    samples.take_turns([options.memory_backend], ["footprint"], take_turn, options.rounds)


def memory_tables(samples: Samples) -> Iterator[Table]:
    title = f"Writing and reading {FOOTPRINT_MIB // samples.shrink} MiB, in one request each"
    growth = {name: samples.medians(name, "footprint")["MiB"] for name in samples.values}
    yield [[title, "Growth, MiB"], *([name, f"{mib:.1f}"] for name, mib in growth.items())]


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--folder", default=str(ROOT / "build"), help="on the disk to measure; needs 10 GiB")
    add(
        "--memory-backend",
        choices=["POSIX", "OBJ"],
        default="POSIX",
        help="for the part 'memory'; OBJ writes to the store that the AWS variables name",
    )


SUITE = Suite(
    {
        "cached": Part(partial(measure, False), partial(tables, "Page cache"), targets, rounds=11),
        "direct": Part(partial(measure, True), partial(tables, "O_DIRECT"), targets, rounds=11),
        "memory": Part(measure_memory, memory_tables, rounds=1),
    },
    list(ENGINES),
    add_options,
)
