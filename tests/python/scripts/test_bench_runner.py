"""The benchmarks' runner: its processes, its turns, and a part that fails."""

import os
import subprocess
import sys
import time

import pytest

from benchmarks.runner.process import ROOT, BenchError, Launch, Program
from benchmarks.runner.results import Samples, load
from benchmarks.runner.worker import Worker, run_in_worker


def test_a_worker_keeps_its_object_and_gets_its_settings():
    with Worker("list", list, "ab", launch=Launch({"CHOSEN": "yes"})) as worker:
        worker.call("append", "c")
        assert worker.call("copy") == ["a", "b", "c"]
        assert worker.call(os.getenv, "CHOSEN") == "yes"
        assert worker.call(os.getpid) == worker.pid
    with pytest.raises(ProcessLookupError):
        os.kill(worker.pid, 0)


@pytest.mark.parametrize(
    ("call", "timeout_s", "message"),
    [
        ((int, "x"), 60, "int: ValueError: invalid literal"),
        ((os._exit, 3), 60, "ended with status 3"),
        ((time.sleep, 600), 0.1, "no answer in 0.1 s"),
    ],
)
def test_a_workers_failure_is_named(call, timeout_s, message):
    with pytest.raises(BenchError, match=message):
        run_in_worker(*call, launch=Launch(timeout_s=timeout_s))


def test_a_programs_figures_count_only_if_it_succeeds():
    script = """echo '{"a": 1}'; echo a log line; echo '{"b": 2}'; exit $0"""
    assert Program("/bin/sh", "-c", script, 0).run() == {"a": 1, "b": 2}
    with pytest.raises(BenchError, match="ended with status 1"):
        Program("/bin/sh", "-c", script, 1).run()


def test_engines_alternate_and_the_warm_up_is_discarded():
    turns, samples = [], Samples()

    def measure(engine, case):
        turns.append(engine + case)
        return {"turn": len(turns)}

    samples.take_turns("ab", "12", measure, rounds=2, warm_up=True)
    assert " ".join(turns) == "a1 b1 a2 b2 b1 a1 b2 a2 a1 b1 a2 b2"
    assert samples.all("a", "1") == {"turn": [6, 9]}
    assert samples.medians("a", "1") == {"turn": 7.5}


def test_a_part_that_fails_fails_the_run_and_stops_no_other(tmp_path):
    options = ["--parts", "cached", "direct", "--engines", "pread", "--programs", tmp_path]
    paths = ["--folder", tmp_path, "--results", tmp_path / "results.json"]
    command = [sys.executable, "-m", "benchmarks", "storage", "--shrink", "16", *options, *paths]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1
    assert f"cached failed: {tmp_path / 'storage_limits'} is not a program" in result.stderr
    assert list(load(tmp_path / "results.json")) == ["direct"]
