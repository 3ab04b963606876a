"""Runs one measurement in fresh processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

from routes import LOOPBACK


def measure(python: str, command: list[str], environment: dict[str, str]) -> dict[str, float]:
    """Runs a script of this folder, whose last line of output holds its figures."""
    line = [python, str(Path(__file__).with_name(command[0])), *command[1:]]
    quiet = {"NIXL_LOG_LEVEL": "WARN"}
    result = subprocess.run(
        line, env=os.environ | LOOPBACK | quiet | environment, stdout=subprocess.PIPE, text=True
    )
    if result.returncode != 0:
        sys.exit(f"{' '.join(line)} ended with status {result.returncode}")
    return dict(json.loads(result.stdout.splitlines()[-1]))
