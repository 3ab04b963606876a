"""Prints the share of the core's lines that have run, and fails if it is too small.

Usage: check_coverage.py BUILD_DIRECTORY [ROOT]
"""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

CORE = ("src/worker", "src/conn", "src/proto", "src/core")
MIN_PERCENT = 90


def read_lines(build: Path, root: Path) -> dict[tuple[Path, int], bool]:
    """Whether each line of code has run, in any of the objects that it was compiled into."""
    notes = sorted(build.resolve().rglob("*.gcno"))
    if not notes:
        sys.exit(f"{build} was not built for coverage")
    command = ["gcov", "--json-format", "--stdout", *map(str, notes)]
    reports = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines: dict[tuple[Path, int], bool] = defaultdict(bool)
    for report in reports.splitlines():
        for file in json.loads(report)["files"]:
            source = (build / file["file"]).resolve()
            if source.is_relative_to(root) and source.exists():
                for line in file["lines"]:
                    lines[source.relative_to(root), line["line_number"]] |= line["count"] > 0
    return lines


def show(name: str, lines: list[bool]) -> None:
    print(f"{name:<12}{sum(lines):>6} of {len(lines):>5} lines{sum(lines) / len(lines):>8.1%}")


def main() -> int:
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    root = Path(sys.argv[2] if len(sys.argv) > 2 else ".").resolve()
    lines = read_lines(Path(sys.argv[1]), root)
    core = []
    for folder in CORE:
        own = [has_run for (source, _), has_run in lines.items() if source.is_relative_to(folder)]
        if own:
            show(folder, own)
        core += own
    if not core:
        sys.exit(f"the build has no line of {', '.join(CORE)}")
    show("the core", core)
    if 100 * sum(core) < MIN_PERCENT * len(core):
        sys.exit(f"less than {MIN_PERCENT}% of the core's lines have run")
    return 0


if __name__ == "__main__":
    sys.exit(main())
