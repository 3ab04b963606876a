"""Hands over to the `kvferry` command, a C program that is installed inside this package."""

import os
import signal
import sys
from importlib import metadata, resources
from typing import NoReturn

from kvferry.nixl._alias import real_nixl


def _say_which_nixl() -> None:
    if folder := real_nixl():
        ours = next(iter(metadata.distributions(name="nixl")), None)
        if ours and ours.version.endswith("+kvferry"):
            verdict = f"kvferry, not the NIXL in {folder}"
        else:
            verdict = f"the NIXL in {folder}, not kvferry; installing compat/nixl changes that"
        print(f"kvferry: 'import nixl' gives {verdict}", file=sys.stderr, flush=True)


def main() -> NoReturn:
    if sys.argv[1:2] == ["info"]:
        _say_which_nixl()
    program = str(resources.files("kvferry") / "kvferry")
    # Python ignores these signals, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execv(program, [program, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"kvferry: cannot run {program}: {error.strerror}")


if __name__ == "__main__":
    main()
