"""Measures shuffled 32 KiB blocks in GPU memory between two processes, and judges the marks.

The exit status is 1 when a measurement of kvferry fails or a mark is missed.
"""

import argparse
import ctypes.util
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from gpu_driver import Driver, NoGpuError
from routes import LOOPBACK

MIB = 1024
STANDIN_MIB = 4
TIMEOUT_S = 120
PEER_TIMEOUT_S = 30
SAME_HOST = {"KVFERRY_SAME_HOST": "1"}
OVER_TCP = {"KVFERRY_SAME_HOST": "0", "UCX_TLS": "tcp,cuda_copy"}

Figures = dict[str, Any]


def figures_of(command: list[str], settings: dict[str, str], timeout: int) -> Figures:
    environment = os.environ | LOOPBACK | {"NIXL_LOG_LEVEL": "WARN"} | settings
    result = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, timeout=timeout, check=True
    )
    figures: Figures = {}
    for line in result.stdout.splitlines():
        if match := re.fullmatch(r"(\w+) (\S+)", line):
            figures[match[1]] = match[2] if match[1] == "route" else float(match[2])
        else:
            print(line)  # UCX logs to standard output.
    return figures


def find_cublas() -> str | None:
    """The one that was installed with torch, else the system's."""
    for folder in sys.path:
        for library in sorted(Path(folder).glob("nvidia/*/lib/libcublas.so.*")):
            return str(library)
    return ctypes.util.find_library("cublas")


class Run:
    def __init__(self, options: argparse.Namespace, driver: Driver) -> None:
        self.options = options
        self.driver = driver
        self.mib = str(STANDIN_MIB if driver.is_standin else MIB)
        self.title = ""
        self.failures: list[str] = []

    def measure(self, plan: str, route: str, settings: dict[str, str], *extra: str) -> Figures:
        command = [self.options.program, *plan.split(), self.mib, *extra]
        if self.options.library_path:
            settings = settings | {"LD_LIBRARY_PATH": self.options.library_path}
        figures = figures_of(command, settings, TIMEOUT_S)
        if figures["route"] != route:
            self.failures.append(f"{plan} took the route {figures['route']}, not {route}")
        return figures

    def show(self, title: str, figures: Figures) -> None:
        print(
            f"\n{title}, by {figures['route']}: {figures['transfer']:.2f} GB/s"
            f" ({figures['with_making']:.2f} with making the request)"
        )
        self.title = title

    def compare(self, figures: Figures, name: str, speed: float, mark: float | None) -> None:
        ratio = figures["transfer"] / speed
        verdict = ""
        if mark is not None and not self.driver.is_standin:
            verdict = f"; the mark is {mark:g}: {'met' if ratio >= mark else 'MISSED'}"
            if ratio < mark:
                self.failures.append(f"{self.title} missed its mark against {name}")
        print(f"  {ratio:.2f} times {name} ({speed:.2f} GB/s){verdict}")

    def compare_peer(
        self, figures: Figures, operation: str, memory: str, settings: dict[str, str]
    ) -> None:
        if not self.options.peer:
            return
        module = self.options.peer_module
        script = str(Path(__file__).with_name("gpu_scattered.py"))
        command = [self.options.peer, script, module, operation, memory, self.mib]
        try:
            speed = figures_of(command, settings, PEER_TIMEOUT_S)["transfer"]
        except subprocess.SubprocessError as error:
            print(f"  {module}: SKIPPED, since it failed: {error}")
        else:
            self.compare(figures, module, speed, None)

    def between_processes(self, operation: str) -> None:
        figures = self.measure(f"UCX {operation} vram vram", "cuda_ipc", SAME_HOST, "yardsticks")
        self.show(f"VRAM to VRAM, {operation}", figures)
        self.compare(figures, "one contiguous device copy", figures["contiguous"], 0.70)
        self.compare(figures, "an asynchronous copy for each block", figures["each_block"], 10)
        self.compare_peer(figures, operation, "vram", SAME_HOST)

    def to_host(self, memory: str, route: str, mark: float | None) -> None:
        figures = self.measure(f"UCX READ {memory} vram", route, SAME_HOST, "yardsticks")
        self.show(f"VRAM to {memory} DRAM, READ", figures)
        self.compare(figures, "one pinned contiguous copy", figures["contiguous"], mark)
        self.compare_peer(figures, "READ", memory, SAME_HOST)

    def over_tcp(self, operation: str) -> None:
        host = self.measure(f"TCP {operation} pageable pageable", "relay", OVER_TCP)
        figures = self.measure(f"TCP {operation} vram vram", "relay", OVER_TCP)
        self.show(f"VRAM to VRAM over TCP, {operation}", figures)
        self.compare(figures, "host memory over TCP", host["transfer"], 0.85)
        self.compare_peer(figures, operation, "vram", OVER_TCP)

    def beside_multiply(self, cublas: str) -> None:
        load = "fills of memory" if self.driver.is_standin else "8192-square bf16 multiplies"
        print(f"\nVRAM to VRAM, READ after READ, beside {load} in the reading process")
        print("  KVFERRY_GPU_SMS   GB/s alone   GB/s beside   The load takes")
        count = self.driver.sm_count()
        for sms in sorted({max(1, count // share) for share in (16, 8, 4, 2, 1)}):
            settings = SAME_HOST | {"KVFERRY_GPU_SMS": str(sms)}
            figures = self.measure("UCX READ vram vram", "cuda_ipc", settings, "beside", cublas)
            print(
                f"  {sms:>15}   {figures['transfer']:>10.2f}   {figures['beside_load']:>11.2f}"
                f"   {figures['slowdown']:.2f} times as long"
            )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the built gpu_transfer")
    parser.add_argument("--library-path", help="LD_LIBRARY_PATH for that program alone")
    parser.add_argument("--peer", help="a Python that has NIXL and numpy")
    parser.add_argument("--peer-module", default="nixl._api", help="what that Python imports")
    return parser.parse_args()


def measure_all(run: Run) -> None:
    size = f"{run.mib} MiB of shuffled 32 KiB blocks"
    print(f"{run.driver.name()}: {size}; medians, from the post to the end")
    if run.driver.is_standin:
        print("THIS IS THE STAND-IN DRIVER. The figures mean nothing, and no mark is judged.")
    if not run.options.peer:
        print("NIXL: SKIPPED, since no Python that has it was given")

    for operation in ("READ", "WRITE"):
        run.between_processes(operation)
    run.to_host("pinned", "cuda_ipc", 0.85)
    run.to_host("pageable", "shared_memory", None)
    for operation in ("READ", "WRITE"):
        run.over_tcp(operation)
    cublas = "unused" if run.driver.is_standin else find_cublas()
    if cublas is None:
        print("\nThe matrix multiply: SKIPPED, since cuBLAS was not found")
    else:
        run.beside_multiply(cublas)


def main() -> str | None:
    options = parse_options()
    try:
        run = Run(options, Driver())
        measure_all(run)
    except (NoGpuError, OSError, subprocess.SubprocessError) as error:
        return str(error)
    return "\n".join(run.failures) or None


if __name__ == "__main__":
    sys.exit(main())
