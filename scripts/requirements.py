"""Prints the package's dependencies and those of one extra, one to a line.

`pip install .[dev]` would also compile the package, and `make format` must work while it is broken.
"""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
print(*project["dependencies"], *project["optional-dependencies"][sys.argv[1]], sep="\n")
