"""Names the tests whose programs are built from tests/unit. Usage: list_unit_tests.py BUILD"""

import json
import sys
from pathlib import Path

build = Path(sys.argv[1]).resolve()
tests = json.loads((build / "meson-info/intro-tests.json").read_text())
folder = build / "tests/unit"
names = [test["name"] for test in tests if Path(test["cmd"][0]).resolve().is_relative_to(folder)]
if not names:
    sys.exit(f"{build} has no unit tests")
print(*names)
