"""By how much a process grows when it writes and reads much more than it holds."""

import tempfile
from pathlib import Path

import numpy as np

import kvferry
from benchmarks.runner.process import Figures
from benchmarks.runner.suite import MIB


def peak_mib() -> float:
    """getrusage() would include the peak of the parent process."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure(backend: str, folder: str, mib: int) -> Figures:
    pool = np.ones((64, MIB), np.uint8)
    with (
        kvferry.Agent("bench", backends=[backend]) as agent,
        tempfile.TemporaryFile(dir=folder) as file,
    ):
        agent.register(pool)
        is_object = backend == "OBJ"
        stored = (
            agent.register_object("kvferry-bench/large") if is_object else agent.register_file(file)
        )
        local = kvferry.Blocks([(pool[i % len(pool)].ctypes.data, MIB, 0) for i in range(mib)])
        before = peak_mib()
        for start in (agent.write, agent.read):
            start(local, "bench", stored.blocks(MIB, mib)).wait()
        return {"MiB": peak_mib() - before}
