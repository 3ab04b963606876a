"""Neither process of `kvferry bench` is left behind when the other dies."""

import os
import select
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from installed_command import COMMAND, TIMEOUT_S, environment


def child_of(pid):
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(FileNotFoundError, ProcessLookupError):
            _state, parent, *_ = stat.read_text().rpartition(")")[2].split()
            if int(parent) == pid:
                return int(stat.parent.name)
    raise AssertionError(f"process {pid} has no child")


@pytest.fixture
def endless_run(request):
    """The initiator, and a pidfd for the target."""
    flags = ["--backend=TCP", "--max_block_size=4096", "--warmup_iter=2000000000"]
    with subprocess.Popen(
        [COMMAND, "bench", *flags, *getattr(request, "param", [])],
        env=environment(KVFERRY_STALL_TIMEOUT_MS="0"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as initiator:
        try:
            assert initiator.stdout.readline().startswith("kvferry")
            target = os.pidfd_open(child_of(initiator.pid))
            yield initiator, target
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(target, signal.SIGKILL)
            os.close(target)
        finally:
            initiator.kill()


def test_a_dead_target_is_an_error(endless_run):
    initiator, target = endless_run
    signal.pidfd_send_signal(target, signal.SIGKILL)
    assert initiator.wait(TIMEOUT_S) == 1
    assert "target" in initiator.stderr.read()


@pytest.mark.parametrize("endless_run", [["--peer_timeout=3"]], indirect=True)
def test_a_frozen_target_is_an_error(endless_run):
    initiator, target = endless_run
    signal.pidfd_send_signal(target, signal.SIGSTOP)
    assert initiator.wait(TIMEOUT_S) == 1
    assert "target process of rank 1 has been silent for 3 s" in initiator.stderr.read()


def test_the_target_ends_with_the_initiator(endless_run):
    initiator, target = endless_run
    initiator.kill()
    ended, _, _ = select.select([target], [], [], TIMEOUT_S)
    assert ended
