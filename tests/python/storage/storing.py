"""What the storage tests share."""

import mmap
import subprocess
import sys

import numpy as np
import pytest
from aws_mocks import ISOLATED

import kvferry

KIB, MIB = 1 << 10, 1 << 20
TIMEOUT_S = 120


def pages(nbytes):
    """Zeroes, aligned as O_DIRECT likes them."""
    return np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)


def noise(nbytes, seed=1):
    array = pages(nbytes)
    array[:] = np.frombuffer(np.random.default_rng(seed).bytes(nbytes), np.uint8)
    return array


def storage_agent(backend, stall_timeout=None, **options):
    return kvferry.Agent("me", backends={backend: options}, stall_timeout=stall_timeout)


def move(agent, op, array, remote, block_bytes=None):
    """Reads or writes the whole array, and gives the request's report."""
    local = kvferry.Blocks.of(array, block_bytes=block_bytes)
    with agent.register(array), getattr(agent, op)(local, "me", remote) as request:
        request.wait(TIMEOUT_S)
        return request.report()


def isolated():
    """A prefix for in_new_process(), after which no address outside the test can be reached."""
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("no network namespace may be made here")
    return ISOLATED


def in_new_process(function, *arguments, prefix=()):
    """For what cannot be undone in a process. Gives what it printed, to stdout and to stderr."""
    script = (
        f"import sys; sys.path = {sys.path!r}; "
        f"import {function.__module__} as tests; tests.{function.__name__}(*sys.argv[1:])"
    )
    command = [*prefix, sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr
