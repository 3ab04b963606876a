"""Checks the layers of src/ on the symbols of its built objects.

- A file uses only public symbols, and those of files that check_includes.py lets it include.
- No folders call each other in a cycle. A subfolder counts as a folder.
- No cycle of calls within a folder has more than four files.

Naming a table of function pointers, or any other data, is a use but not a call.
Usage: check_cycles.py BUILD_DIRECTORY [ROOT]
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from check_includes import permitted

MAX_CYCLE_FILES = 4
MAX_SYMBOLS_SHOWN = 6


class Object(NamedTuple):
    source: Path
    target: Path  # the folder of objects that are linked together


class Use(NamedTuple):
    user: Path
    owner: Path
    symbol: str
    is_call: bool


def find_objects(build: Path, root: Path) -> dict[Path, Object]:
    """The objects of the library and its plugins. Tests compile some sources again."""
    found = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["directory"], entry["file"]).resolve()
        output = Path(entry["output"])
        if source.is_relative_to(root / "src") and output.parts[0] == "src":
            found[build / output] = Object(source.relative_to(root), output.parent)
    return found


def find_uses(objects: dict[Path, Object]) -> set[Use]:
    command = ["nm", "--extern-only", "--portability", "--print-file-name", *map(str, objects)]
    listing = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if listing.returncode:
        sys.exit("cannot read the objects; build them first")
    definitions: dict[str, list[tuple[Object, str]]] = defaultdict(list)
    references = []
    for line in listing.stdout.splitlines():
        path, _, rest = line.rpartition(": ")
        symbol, kind = rest.split()[:2]
        if kind in "Uwv":
            references.append((objects[Path(path)], symbol))
        else:
            definitions[symbol].append((objects[Path(path)], kind))

    uses = set()
    for user, symbol in references:
        own = [each for each in definitions[symbol] if each[0].target == user.target]
        # Only the library exports anything that another target links with.
        exported = definitions[symbol] if symbol.startswith("kvf_") else []
        for owner, kind in own or exported:
            uses.add(Use(user.source, owner.source, symbol, is_call=kind in "TWi"))
    return uses


def declares(root: Path, allowed: Iterable[str], symbol: str) -> bool:
    """Whether a public header names the symbol, or a header that the table lists singly."""
    headers = [*root.glob("include/**/*.h"), *(root / name for name in allowed)]
    return any(
        header.is_file() and re.search(rf"\b{re.escape(symbol)}\b", header.read_text())
        for header in headers
    )


def describe(uses: Iterable[Use]) -> Iterator[str]:
    symbols = defaultdict(list)
    for use in sorted(uses):
        symbols[use.user, use.owner].append(use.symbol)
    for (user, owner), names in symbols.items():
        more = ", ..." if len(names) > MAX_SYMBOLS_SHOWN else ""
        yield f"    {user} -> {owner}: {', '.join(names[:MAX_SYMBOLS_SHOWN])}{more}"


def forbidden_uses(root: Path, uses: set[Use]) -> Iterator[str]:
    forbidden = []
    for use in uses:
        allowed = permitted(use.user) or ()
        if not str(use.owner).startswith(allowed) and not declares(root, allowed, use.symbol):
            forbidden.append(use)
    if forbidden:
        yield "uses that the table in check_includes.py does not allow:"
        yield from describe(forbidden)


def find_cycles(edges: Iterable[tuple[Path, Path]]) -> list[list[Path]]:
    """The graph's strongly connected components of more than one node."""
    reaches: dict[Path, set[Path]] = defaultdict(set)
    for start, end in edges:
        reaches[start].add(end)
    for via, onward in reaches.items():
        for reached in reaches.values():
            if via in reached:
                reached |= onward
    components = {
        frozenset(other for other in reached if node in reaches.get(other, ()))
        for node, reached in reaches.items()
    }
    return sorted(sorted(component) for component in components if len(component) > 1)


def folder_cycles(calls: list[Use]) -> Iterator[str]:
    crossing = [call for call in calls if call.user.parent != call.owner.parent]
    for folders in find_cycles((call.user.parent, call.owner.parent) for call in crossing):
        yield f"a cycle of folders: {', '.join(map(str, folders))}"
        yield from describe(
            call
            for call in crossing
            if call.user.parent in folders and call.owner.parent in folders
        )


def file_cycles(calls: list[Use]) -> Iterator[str]:
    inner = [call for call in calls if call.user.parent == call.owner.parent]
    for files in find_cycles((call.user, call.owner) for call in inner):
        if len(files) > MAX_CYCLE_FILES:
            names = ", ".join(file.name for file in files)
            yield f"a cycle of {len(files)} files in {files[0].parent}: {names}"
            yield from describe(call for call in inner if {call.user, call.owner} <= set(files))


def main() -> int:
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    build = Path(sys.argv[1])
    root = Path(sys.argv[2] if len(sys.argv) > 2 else ".").resolve()
    objects = find_objects(build, root)
    if not objects:
        sys.exit(f"{build} compiles nothing from {root / 'src'}")
    uses = find_uses(objects)
    calls = [use for use in uses if use.is_call]
    found = [*forbidden_uses(root, uses), *folder_cycles(calls), *file_cycles(calls)]
    for line in found:
        print(line, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
