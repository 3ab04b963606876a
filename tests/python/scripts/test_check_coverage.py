"""The coverage check, on a program that is really compiled and run."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "scripts" / "check_coverage.py"


@pytest.mark.parametrize(("unused", "status", "share"), [(1, 0, "90.0%"), (2, 1, "81.8%")])
def test_nine_lines_in_ten_must_run(tmp_path, unused, status, share):
    functions = "".join(f"void f{i}(void) {{}}\n" for i in range(8 + unused))
    calls = "".join(f"f{i}();" for i in range(8))
    (tmp_path / "src/conn").mkdir(parents=True)
    (tmp_path / "src/conn/conn.c").write_text(f"{functions}int main(void) {{ {calls} }}\n")
    (tmp_path / "src/other.c").write_text("void outside_the_core(void) {}\n")
    build = tmp_path / "build"
    build.mkdir()
    sources = ["../src/conn/conn.c", "../src/other.c"]
    subprocess.run(["gcc", "--coverage", *sources, "-o", "program"], cwd=build, check=True)
    subprocess.run([build / "program"], check=True)

    command = [sys.executable, SCRIPT, build, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    assert result.stdout.split()[-1] == share
