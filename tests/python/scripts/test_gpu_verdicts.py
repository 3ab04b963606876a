"""That `make test-gpu` and the GPU suite fail when they should."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.gpu import suite
from benchmarks.runner.process import BenchError
from benchmarks.runner.report import print_report
from benchmarks.runner.results import Samples
from benchmarks.runner.suite import Options

ROOT = Path(__file__).parents[3]
FAKE_CUDA = Path(os.environ.get("FAKE_CUDA_DIR", ROOT / "build/fake_cuda"))


@pytest.mark.parametrize(
    ("devices", "reason"), [("0", "CUDA_ERROR_NO_DEVICE"), ("1", "fake driver")]
)
def test_make_stops_before_any_set_up(tmp_path, devices, reason):
    for name in ("Makefile", "make", "benchmarks", "compat"):
        (tmp_path / name).symlink_to(ROOT / name)
    result = subprocess.run(
        ["make", "test-gpu"],
        cwd=tmp_path,
        env={
            "PATH": os.environ["PATH"],
            "LD_LIBRARY_PATH": FAKE_CUDA,
            "FAKE_CUDA_DEVICES": devices,
        },
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode != 0
    assert "no GPU" in result.stderr
    assert reason in result.stderr
    assert not (tmp_path / "build").exists()


def measure_ipc(monkeypatch, is_fake, changes):
    at_the_targets = {"route": "cuda_ipc", "transfer": 70, "contiguous": 100, "each_block": 7}
    driver = SimpleNamespace(is_fake=is_fake, name=lambda: "a GPU")
    program = SimpleNamespace(run=lambda: at_the_targets | changes)
    monkeypatch.setattr(suite, "Driver", lambda: driver)
    monkeypatch.setattr(suite, "Program", lambda *_, launch: program)
    options = Options(rounds=1, shrink=1, programs=ROOT, library_path=None, nixl=None)
    samples = Samples()
    suite.SUITE.parts["ipc"].measure(options, samples)
    return {"ipc": samples}


@pytest.mark.parametrize(
    ("is_fake", "changes", "miss"),
    [
        (False, {}, None),
        (False, {"contiguous": 101}, "one contiguous copy"),
        (False, {"each_block": 7.1}, "an asynchronous copy for each block"),
        (True, {"contiguous": 101, "each_block": 7.1}, None),
    ],
)
def test_targets_are_judged_only_on_a_gpu(monkeypatch, capsys, is_fake, changes, miss):
    results = measure_ipc(monkeypatch, is_fake, changes)
    assert print_report(suite.SUITE.parts, results) == (2 if miss else 0)
    output = capsys.readouterr().out
    assert (f"MISS READ: times {miss}" in output) == bool(miss)
    assert ("not judged" in output) == is_fake


def test_another_route_fails_the_part(monkeypatch):
    with pytest.raises(BenchError, match="took the route shared_memory"):
        measure_ipc(monkeypatch, False, {"route": "shared_memory"})
