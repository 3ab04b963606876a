"""Prints the package's dependencies and those of one extra, or else one group, one to a line.

`pip install .[dev]` would also compile the package, and `make format` must work while it is broken.
"""

import sys
import tomllib
from pathlib import Path

name = sys.argv[1]
pyproject = tomllib.loads(Path("pyproject.toml").read_text())
project, groups = pyproject["project"], pyproject["dependency-groups"]
if name in groups:
    print(*groups[name], sep="\n")
else:
    print(*project["dependencies"], *project["optional-dependencies"][name], sep="\n")
