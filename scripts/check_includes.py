"""Checks that includes point one way. Usage: check_includes.py [ROOT]"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

USER_HEADERS = ("include/kvferry/kvferry.h", "include/kvferry/exchange.h")

# What each part may use besides its own files. A name ending in a slash is a whole folder.
# check_cycles.py holds the linked symbols to the same table.
BASE = ("include/", "src/base/")
SYS = (*BASE, "src/sys/")
DEVICE = (*SYS, "src/device/device.h", "src/device/host/copy.h")
MEMORY = (*DEVICE, "src/memory/")
WORKER = (*MEMORY, "src/worker/")
PROTO = (*WORKER, "src/conn/")
BACKEND = (*SYS, "src/spray/", "src/backends/builtin.h", "src/backends/common/")
ALLOWED = {
    "include/": (),
    "src/base/": BASE,
    "src/sys/": BASE,
    "src/device/cuda/": (*DEVICE, "src/device/kernel/"),
    "src/device/hip/": (*DEVICE, "src/device/kernel/"),
    "src/device/host/": DEVICE,
    "src/device/": SYS,
    "src/memory/": DEVICE,
    "src/worker/": MEMORY,
    "src/conn/": WORKER,
    "src/storage/": WORKER,
    "src/proto/": PROTO,
    # The exchange is a client of the agent, through metadata/peers.h. The core never calls it.
    "src/metadata/exchange/": (*MEMORY, "src/metadata/", "src/core/"),
    "src/metadata/": MEMORY,
    "src/telemetry/": MEMORY,
    "src/core/devices.c": ("src/core/devices.h", "src/device/"),
    "src/core/": (
        *PROTO,
        "src/proto/",
        "src/storage/",
        "src/metadata/",
        "src/telemetry/",
        "src/backends/builtin.h",
    ),
    "src/spray/": BASE,
    "src/backends/ucx/": (*BACKEND, "src/device/cuda/driver.h"),
    "src/backends/": BACKEND,
    "cli/": (*USER_HEADERS, "src/base/text_file.h", "src/sys/dynlib.h"),
    "compat/": USER_HEADERS,
    "examples/backend/": ("include/",),
    "examples/": USER_HEADERS,
    "python/": USER_HEADERS,
}
# Each member of these is a subfolder, or a file with its header, and may not use another.
INDEPENDENT_MEMBERS = ("src/proto/", "src/backends/")
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def permitted(source: Path) -> tuple[str, ...] | None:
    """What a file may use, or None if no rule covers it."""
    for part, allowed in ALLOWED.items():
        if not source.is_relative_to(part):
            continue
        if part in INDEPENDENT_MEMBERS:
            member = part + Path(source.relative_to(part).parts[0]).stem
            return (f"{member}/", f"{member}.", *allowed)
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
