"""Hands over to the `kvferry` command, a C program that is installed inside this package."""

import os
import signal
import sys
from importlib import resources
from typing import NoReturn


def main() -> NoReturn:
    program = str(resources.files("kvferry") / "kvferry")
    # Python ignores these, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execv(program, [program, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"kvferry: cannot run {program}: {error.strerror}")


if __name__ == "__main__":
    main()
