"""A Python object in a process of its own, under any interpreter and in any namespace."""

import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from operator import attrgetter
from typing import Any, TypeVar

from benchmarks.runner.process import DEFAULT_LAUNCH, BenchError, Launch, Process

Result = TypeVar("Result")


class Worker(Process):
    """Holds `factory(*arguments)`. If that has `poll_until(pipe)`, it runs between the calls."""

    def __init__(
        self,
        name: str,
        factory: Callable[..., object] = object,
        *arguments: object,
        python: str = sys.executable,
        launch: Launch = DEFAULT_LAUNCH,
    ) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            code = f"from {__name__} import _serve; _serve({theirs.fileno()})"
            super().__init__(name, [python, "-c", code], launch, pass_fds=[theirs.fileno()])
        self._is_starting = True
        self._send(sys.path if python == sys.executable else None)
        self._send((factory, arguments))

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):  # answer() reports how the process ended.
            self.pipe.send(message)

    def answer(self) -> Any:
        """The result of the oldest call that has not been answered."""
        self._await_output(self.pipe.fileno())
        try:
            error, result = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise self._ended() from None
        if error:
            raise BenchError(f"{self.name}: {error}")
        return result

    def wait_until_started(self) -> None:
        if self._is_starting:
            self._is_starting = False
            self.answer()

    def ask(self, callee: str | Callable[..., object], *arguments: object) -> None:
        """Starts a call to a function, or to the object's method of that dotted name."""
        self.wait_until_started()
        self._send((callee, arguments))

    def call(self, callee: str | Callable[..., object], *arguments: object) -> Any:
        self.ask(callee, *arguments)
        return self.answer()

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        self.pipe.close()


def run_in_worker(
    function: Callable[..., Result],
    *arguments: object,
    python: str = sys.executable,
    launch: Launch = DEFAULT_LAUNCH,
) -> Result:
    with Worker(function.__name__, python=python, launch=launch) as worker:
        result: Result = worker.call(function, *arguments)
    return result


def _serve(fd: int) -> None:
    pipe = Connection(fd)
    os.set_inheritable(fd, False)
    try:
        sys.path = pipe.recv() or sys.path
        factory, arguments = pipe.recv()
        served, result = factory(*arguments), None
        while True:
            pipe.send((None, result))
            if hasattr(served, "poll_until"):
                served.poll_until(pipe)
            try:
                callee, arguments = pipe.recv()
            except (EOFError, ConnectionError):
                os._exit(0)
            result = (attrgetter(callee)(served) if isinstance(callee, str) else callee)(*arguments)
    except Exception as error:
        traceback.print_exc()
        with suppress(ConnectionError):
            pipe.send((f"{type(error).__name__}: {error}", None))
        os._exit(1)
