"""That `make test-gpu` and the GPU marks fail when they should."""

import argparse
import importlib
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]
STANDIN = Path(os.environ.get("STANDIN_DIR", ROOT / "build/standin"))


@pytest.mark.parametrize(("devices", "reason"), [("0", "CUDA_ERROR_NO_DEVICE"), ("1", "stand-in")])
def test_make_stops_before_any_set_up(tmp_path, devices, reason):
    for name in ("Makefile", "make", "benchmarks", "compat"):
        (tmp_path / name).symlink_to(ROOT / name)
    result = subprocess.run(
        ["make", "test-gpu"],
        cwd=tmp_path,
        env={"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": STANDIN, "STANDIN_DEVICES": devices},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode != 0
    assert "no GPU" in result.stderr
    assert reason in result.stderr
    assert not (tmp_path / "build").exists()


@pytest.mark.parametrize(
    ("is_standin", "changes", "failure"),
    [
        (False, {}, None),
        (False, {"contiguous": 101}, "contiguous device copy"),
        (False, {"each_block": 7.1}, "copy for each block"),
        (False, {"route": "shared_memory"}, "took the route shared_memory"),
        (True, {"contiguous": 101, "each_block": 7.1}, None),
    ],
)
def test_marks_are_judged_only_on_a_gpu(monkeypatch, capsys, is_standin, changes, failure):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    marks = importlib.import_module("gpu_marks")
    at_the_marks = {"transfer": 70, "with_making": 1, "contiguous": 100, "each_block": 7}
    monkeypatch.setattr(
        marks, "figures_of", lambda *_: {"route": "cuda_ipc"} | at_the_marks | changes
    )
    options = argparse.Namespace(program="", library_path=None, peer=None)
    run = marks.Run(options, SimpleNamespace(is_standin=is_standin))
    run.between_processes("READ")
    assert [failure in text for text in run.failures] == ([True] if failure else [])
    assert ("the mark is" in capsys.readouterr().out) != is_standin
