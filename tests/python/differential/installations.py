"""Runs programs on NIXL and on kvferry. `make test-python` installs what this needs."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[2] / "build"
NIXL_PYTHON = BUILD / "nixl/bin/python"
ALIAS = BUILD / "alias"

_INTERPRETERS = {"nixl": NIXL_PYTHON, "kvferry.nixl": sys.executable}


def run(command, **settings):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("NIXL_", "KVFERRY_", "UCX_"))
    }
    loopback = {"UCX_NET_DEVICES": "lo", "KVFERRY_TCP_INTERFACES": "lo"}
    environment = inherited | loopback | {"OPENBLAS_NUM_THREADS": "1"} | settings
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def report_of(program, package, *arguments, **settings):
    """A program takes the package to import, and a file for its JSON: NIXL logs to stdout."""
    with tempfile.NamedTemporaryFile() as report:
        run([_INTERPRETERS[package], HERE / program, package, report.name, *arguments], **settings)
        return json.load(report)
