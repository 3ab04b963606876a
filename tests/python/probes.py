"""Ways to observe the interpreter."""

import itertools
import os
import subprocess
import sys
import textwrap
import time
import tracemalloc

from remote import PATIENCE


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
    return result


def run(*command, **environment):
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=100
    )


def run_script(source):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def peak_allocation(poll):
    tracemalloc.start()
    try:
        rounds = itertools.repeat(None, 1000)
        tracemalloc.clear_traces()
        for _ in rounds:
            poll()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
