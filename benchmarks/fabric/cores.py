"""Keeps the cores from halting while a measurement runs.

The switches forward on the same cores as the hosts. A virtual machine that halts a core may wait
milliseconds to get it back, and every link stops meanwhile.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

MAX_CORES = 8
# The spinner gives way to every other thread, and ends with its parent.
SPINNER = """
import os, sys
os.sched_setaffinity(0, [int(sys.argv[1])])
os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
while os.getppid() == int(sys.argv[2]):
    os.sched_yield()
"""


@contextmanager
def cores_awake() -> Iterator[None]:
    with ExitStack() as stack:
        for core in sorted(os.sched_getaffinity(0))[:MAX_CORES]:
            command = [sys.executable, "-c", SPINNER, str(core), str(os.getpid())]
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        yield
