"""As much of torch_kv_cache.py as runs without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")


def run(*arguments):
    command = [sys.executable, Path(__file__).with_name("torch_kv_cache.py"), *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def test_it_passes_on_the_cpu():
    result = run("--device=cpu", "--pages=32")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("ok: cpu") == 6


def test_it_fails_without_a_gpu():
    result = run()
    assert result.returncode == 1
    assert "finds no GPU" in result.stderr
