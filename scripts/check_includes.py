"""Checks that includes point one way. Usage: check_includes.py [ROOT]"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

USER_HEADERS = ("include/kvferry/kvferry.h", "include/kvferry/exchange.h")

# What each part may include besides its own files. A name ending in a slash is a whole folder.
BASE = ("include/", "src/base/")
SYS = (*BASE, "src/sys/")
MEMORY = (*SYS, "src/memory/")
FILES = (*SYS, "src/storage/driver.h", "src/files/")
BACKEND = (*MEMORY, *FILES, "src/relay/", "src/spray/", "src/backends/builtin.h")
ALLOWED = {
    "include/": (),
    "src/base/": BASE,
    "src/sys/": BASE,
    "src/memory/": SYS,
    "src/metadata/": MEMORY,
    "src/relay/": MEMORY,
    "src/storage/": MEMORY,
    "src/files/": FILES,
    "src/spray/": BASE,
    "src/telemetry/": SYS,
    "src/core/": (
        *MEMORY,
        "src/relay/",
        "src/storage/",
        "src/metadata/",
        "src/telemetry/",
        "src/backends/builtin.h",
    ),
    "cli/": USER_HEADERS,
    "compat/": USER_HEADERS,
    "examples/backend/": ("include/",),
    "examples/": USER_HEADERS,
    "python/": USER_HEADERS,
}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def permitted(source: Path) -> tuple[str, ...] | None:
    """What a file may include, or None if no rule covers it."""
    if source.parts[:2] == ("src", "backends"):
        own_folder = (f"src/backends/{source.parts[2]}/",) if len(source.parts) > 3 else ()
        return (*BACKEND, *own_folder)
    for part, allowed in ALLOWED.items():
        if source.is_relative_to(part):
            return (part, *allowed)
    return None


def resolve(root: Path, source: Path, name: str) -> str | None:
    """The project's file that an include means, or None for somebody else's header."""
    for folder in (source.parent, source.parts[0], "include", "src", "."):
        header = os.path.normpath(Path(folder, name))
        if (root / header).is_file():
            return header
    return None


def violations(root: Path, source: Path) -> Iterator[str]:
    allowed = permitted(source)
    if allowed is None:
        yield f"{source}: no rule covers this folder; add one to {Path(__file__).name}"
        return
    for number, line in enumerate((root / source).read_text().splitlines(), start=1):
        match = INCLUDE.match(line)
        header = match and resolve(root, source, match[1])
        if header and not header.startswith(allowed):
            yield f"{source}:{number}: may not include {header}"


def main() -> int:
    root = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
    folders = {Path(part).parts[0] for part in ALLOWED}
    sources = sorted(path for folder in folders for path in (root / folder).rglob("*.[ch]"))
    if not sources:
        sys.exit(f"no C files under {root}")
    found = [line for path in sources for line in violations(root, path.relative_to(root))]
    for line in found:
        print(line, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
