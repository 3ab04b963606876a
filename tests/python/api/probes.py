"""Ways to observe the interpreter."""

import itertools
import os
import subprocess
import sys
import textwrap
import time
import tracemalloc

from remote import TIMEOUT_S


def until(condition):
    deadline = time.monotonic() + TIMEOUT_S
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


def interrupt_at(step, call, *arguments):
    """Presses Ctrl-C before the call's bytecode number `step`. False if the call ended first."""
    steps = itertools.count()

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(steps) == step:
            raise KeyboardInterrupt
        return trace

    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None  # It may hit a finalizer.
    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 wants this before settrace().
    sys.settrace(trace)
    try:
        call(*arguments)
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(previous)
        sys.unraisablehook = hook
    return next(steps) > step
