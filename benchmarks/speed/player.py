"""A program under measurement: in a network namespace of its own, and stopped between turns."""

import contextlib
import functools
import json
import os
import shlex
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

from routes import LOOPBACK
from speed.results import BenchError

ROOT = Path(__file__).resolve().parents[2]
EXIT_S = 10


@functools.cache
def isolation() -> tuple[str, ...]:
    """What to put before a command to leave it only loopback. Empty where that is not allowed."""
    as_root = ("--map-root-user",) if os.geteuid() else ()
    script = 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@"'
    prefix = ("unshare", *as_root, "--net", "sh", "-c", script, "isolated")
    with contextlib.suppress(FileNotFoundError):
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    print("No network namespace may be made here, so this uses the host's loopback.")
    return ()


class Player:
    """It answers with lines of JSON, and ends with its input."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        self._name = shlex.join(command)
        common = LOOPBACK | {"NIXL_LOG_LEVEL": "WARN", "PYTHONPATH": str(ROOT / "benchmarks")}
        self._process = subprocess.Popen(
            [*isolation(), *command],
            env=os.environ | common | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            process_group=0,
        )

    def _signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def answer(self) -> dict[str, float]:
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith(b"{"):
                return dict(json.loads(line))
            print(line.decode(errors="replace"), end="")  # UCX logs to standard output.
        raise BenchError(f"{self._name} ended with status {self._process.wait()}")

    def take_turn(self, question: str) -> dict[str, float]:
        assert self._process.stdin
        self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # answer() says how it ended.
            self._process.stdin.write(f"{question}\n".encode())
        figures = self.answer()
        # NIXL's progress threads spin even when it is idle.
        self._signal(signal.SIGSTOP)
        return figures

    def close(self) -> None:
        self._signal(signal.SIGCONT)
        try:
            self._process.communicate(timeout=EXIT_S)
        except subprocess.TimeoutExpired:
            self._signal(signal.SIGKILL)
            self._process.wait()


@contextlib.contextmanager
def playing(command: list[str], environment: dict[str, str]) -> Iterator[Player]:
    if not os.access(command[0], os.X_OK):
        raise BenchError(f"{command[0]} is not a program; `make bench-speed` sets it up")
    with contextlib.closing(Player(command, environment)) as player:
        yield player
