"""What the tests of the LIBFABRIC backend and of SPRAY's libfabric wire share."""

import sys
from pathlib import Path

NEWEST = {"LD_LIBRARY_PATH": str(Path(__file__).resolve().parents[3] / "build/libfabric/lib")}
APART = {"KVFERRY_SAME_HOST": "0", "KVFERRY_CPUS": "2"}


def command(host, line, **variables):
    program = Path(sys.executable).with_name("kvferry")
    return host.run(program, *line.split(), **APART, **variables)
