"""Calls the methods of an object that lives in a process of its own, on a host of the fabric."""

import importlib
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from fabric.endpoints import METRICS_PORT
from fabric.network import Fabric, FabricError, tool_environment

ROOT = Path(__file__).resolve().parents[2]
PATIENCE_S = 120


def host_environment() -> dict[str, str]:
    return tool_environment() | {
        "KVFERRY_SAME_HOST": "0",
        "KVFERRY_TCP_INTERFACES": "eth0",
        "KVFERRY_SPRAY_INTERFACES": "eth0",
        "UCX_TLS": "tcp",
        "KVFERRY_UCX_OWN_TCP": "0",  # Our TCP is a contender of its own.
        "UCX_NET_DEVICES": "eth0",
        "NIXL_LOG_LEVEL": "WARN",
        "OPENBLAS_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": f"{ROOT / 'benchmarks'}:{ROOT / 'examples'}",
    }


class Remote:
    def __init__(self, host: str, pipe: Connection) -> None:
        self.host = host
        self._pipe = pipe

    def ask(self, *call: Any) -> None:
        """Starts a call: the method's name, then its arguments. `answer` gives the result."""
        try:
            self._pipe.send(call)
        except ConnectionError:
            raise FabricError(f"the process on {self.host} has ended") from None

    def answer(self) -> Any:
        if not self._pipe.poll(PATIENCE_S):
            raise FabricError(f"{self.host} gave no answer in {PATIENCE_S} s")
        try:
            error, result = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise FabricError(f"the process on {self.host} has ended") from None
        if error:
            raise FabricError(f"on {self.host}: {error}")
        return result

    def call(self, *call: Any) -> Any:
        self.ask(*call)
        return self.answer()


@contextmanager
def start_remote(
    fabric: Fabric, host: str, python: str, factory: str, *arguments: Any
) -> Iterator[Remote]:
    """`factory` is MODULE:CLASS. The first `answer` comes once the object has been made."""
    telemetry = {
        "NIXL_TELEMETRY_EXPORTER": "prometheus",
        "NIXL_TELEMETRY_PROMETHEUS_LOCAL": "y",
        "NIXL_TELEMETRY_PROMETHEUS_PORT": str(METRICS_PORT),
    }
    pipe, theirs = multiprocessing.Pipe()
    command = fabric.on(host, python, "-m", "fabric.remote", str(theirs.fileno()), factory)
    environment = host_environment() | telemetry
    with pipe, subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()]) as process:
        theirs.close()
        try:
            remote = Remote(host, pipe)
            remote.ask(*arguments)
            yield remote
        finally:
            process.kill()


def _serve(pipe: Connection, factory: str) -> None:
    module, _, name = factory.partition(":")
    try:
        served = getattr(importlib.import_module(module), name)(*pipe.recv())
        pipe.send((None, None))
        while True:
            method, *arguments = pipe.recv()
            pipe.send((None, getattr(served, method)(*arguments)))
    except (EOFError, BrokenPipeError):
        # An orderly exit would wait for peers that may be cut off.
        os._exit(0)
    except Exception as error:
        with suppress(BrokenPipeError):
            pipe.send((f"{type(error).__name__}: {error}", None))
        os._exit(1)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2])
