"""Hands over to the `kvferry` command, a C program that is installed inside this package."""

import os
import shutil
import signal
import sys
from importlib import resources, util
from pathlib import Path
from typing import NoReturn

from kvferry.nixl._alias import real_nixl

_PROGRAM = str(resources.files("kvferry") / "kvferry")
_TRIED = "_KVFERRY_TRIED_NIXLBENCH"


def _nixl_is_ours() -> bool:
    """Whether `import nixl` gives kvferry, found without loading NVIDIA's."""
    try:
        spec = util.find_spec("nixl")
    except ValueError as error:
        sys.exit(f"kvferry: {error}")
    return bool(spec and spec.origin and b"kvferry" in Path(spec.origin).read_bytes())


def _say_which_nixl() -> None:
    is_ours = _nixl_is_ours()
    if extension := real_nixl():
        folder = extension.parent
        if is_ours:
            verdict = f"kvferry, not the NIXL in {folder}"
        else:
            verdict = f"the NIXL in {folder}, not kvferry; KVFERRY_REPLACE_NIXL=1 changes that"
        print(f"kvferry: 'import nixl' gives {verdict}", file=sys.stderr, flush=True)


def _run(program: str, *arguments: str) -> NoReturn:
    # Python ignores these signals, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execv(program, [program, *arguments])
    except OSError as error:
        sys.exit(f"kvferry: cannot run {program}: {error.strerror}")


def main() -> NoReturn:
    if sys.argv[1:2] in (["info"], ["doctor"]):
        _say_which_nixl()
    _run(_PROGRAM, *sys.argv[1:])


def _is_ours(program: str) -> bool:
    if not os.access(program, os.R_OK):
        return False
    with open(program, "rb") as file:
        return b"kvferry.__main__" in file.read(4096)


def _hand_over_to_other_nixlbench() -> None:
    """Returns if PATH has none. Each is tried once, since a shim, as pyenv's, leads back here."""
    tried = os.environ.get(_TRIED, "").split(os.pathsep)
    for folder in os.get_exec_path():
        program = shutil.which("nixlbench", path=folder)
        if program and program not in tried and not _is_ours(program):
            os.environ[_TRIED] = os.pathsep.join([*tried, program])
            _run(program, *sys.argv[1:])


def nixlbench() -> NoReturn:
    """`kvferry bench`. Like `import nixl`, it hides NVIDIA's only where the drop-in is on."""
    if not _nixl_is_ours():
        _hand_over_to_other_nixlbench()
    _run(_PROGRAM, "bench", *sys.argv[1:])


if __name__ == "__main__":
    main()
