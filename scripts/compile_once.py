"""Copies a build's compilation database, keeping only the first command for each source.

Plugins and tests compile some of the library's sources again, and clang-tidy would analyse such a
file once for each command. Usage: compile_once.py BUILD_DIRECTORY NEW_DIRECTORY
"""

import json
import sys
from pathlib import Path

build, target = map(Path, sys.argv[1:])
first: dict[Path, dict[str, str]] = {}
for entry in json.loads((build / "compile_commands.json").read_text()):
    first.setdefault(Path(entry["directory"], entry["file"]).resolve(), entry)
target.mkdir(exist_ok=True)
(target / "compile_commands.json").write_text(json.dumps(list(first.values())))
