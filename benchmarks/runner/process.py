"""Starts the processes that are measured, and reads the figures of those that are C programs."""

import contextlib
import functools
import json
import os
import select
import shlex
import signal
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from benchmarks.runner.routes import LOOPBACK

ROOT = Path(__file__).resolve().parents[2]

Figures = dict[str, float]


class BenchError(Exception):
    """A measurement could not be made, or its results could not be read."""


@dataclass(frozen=True)
class Launch:
    """How a process is started. It keeps to loopback, unless `environment` names an interface."""

    environment: dict[str, str] = field(default_factory=dict)
    prefix: Sequence[str] = ()
    """A command that runs the process, such as one that enters a namespace."""
    suspendable: bool = False
    """Gives it a process group, so that `running()` stops its children too."""
    timeout_s: float = 120
    """For each answer."""

    def full_environment(self) -> dict[str, str]:
        path = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
        common = {
            "NIXL_LOG_LEVEL": "WARN",
            "OPENBLAS_NUM_THREADS": "1",
            "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin",
            "PYTHONPATH": os.pathsep.join(path),
        }
        return os.environ | LOOPBACK | common | self.environment


DEFAULT_LAUNCH = Launch()


@functools.cache
def isolation() -> tuple[str, ...]:
    """The prefix that leaves a process only loopback. Empty where that is not allowed."""
    as_root = ("--map-root-user",) if os.geteuid() else ()
    # On loopback kvferry replaces BBR, which other engines would keep. So all get CUBIC.
    cubic = "ip route change local 127.0.0.1 dev lo table local proto kernel congctl cubic"
    script = f'ip link set lo up && {{ {cubic}; exec "$@"; }}'
    prefix = ("unshare", *as_root, "--net", "sh", "-c", script, "isolated")
    with contextlib.suppress(FileNotFoundError):
        environment = DEFAULT_LAUNCH.full_environment()
        if subprocess.run([*prefix, "true"], env=environment, capture_output=True).returncode == 0:
            return prefix
    return ()


class Process:
    """Killed on leaving its `with`, since an orderly exit may wait for peers that are cut off."""

    def __init__(self, name: str, command: Sequence[str], launch: Launch, **popen: Any) -> None:
        if not os.access(command[0], os.X_OK):
            raise BenchError(f"{command[0]} is not a program; the suite's make target sets it up")
        self.name, self._launch = name, launch
        self._process = subprocess.Popen(
            [*launch.prefix, *command],
            env=launch.full_environment(),
            process_group=0 if launch.suspendable else None,
            **popen,
        )
        self.pid = self._process.pid

    def _signal(self, number: signal.Signals) -> None:
        if self._launch.suspendable:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)
        else:
            self._process.send_signal(number)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Resumes the process, and stops it afterwards: NIXL's threads spin even when idle."""
        self._signal(signal.SIGCONT)
        yield
        self._signal(signal.SIGSTOP)

    def _await_output(self, fd: int) -> None:
        poll = select.poll()
        poll.register(fd, select.POLLIN)
        if not poll.poll(1000 * self._launch.timeout_s):
            raise BenchError(f"{self.name} gave no answer in {self._launch.timeout_s:g} s")

    def _ended(self) -> BenchError:
        return BenchError(f"{self.name} ended with status {self._process.wait()}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._signal(signal.SIGKILL)
        self._process.__exit__(None, None, None)


class Program(Process):
    """A C program, which prints its figures as one JSON object to a line."""

    def __init__(self, *command: object, launch: Launch = DEFAULT_LAUNCH) -> None:
        words, pipe = [str(word) for word in command], subprocess.PIPE
        super().__init__(shlex.join(words), words, launch, stdin=pipe, stdout=pipe, bufsize=0)

    def _answers(self) -> Iterator[dict[str, Any]]:
        assert self._process.stdout
        while True:
            self._await_output(self._process.stdout.fileno())
            if not (line := self._process.stdout.readline()):
                return
            if line.startswith(b"{"):
                yield json.loads(line)
            else:
                print(line.decode(errors="replace"), end="")  # UCX logs to standard output.

    def call(self, question: str) -> Figures:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # Reported below, with the exit status.
            self._process.stdin.write(f"{question}\n".encode())
        for answer in self._answers():
            return answer
        raise self._ended()

    def run(self) -> dict[str, Any]:
        """Waits for the program's end, and returns all that it has printed."""
        with self:
            figures = {name: value for each in self._answers() for name, value in each.items()}
            if self._process.wait() != 0:
                raise self._ended()
        return figures
