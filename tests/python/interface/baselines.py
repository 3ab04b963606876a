"""Records the installed package's interface, unless that would hide a break.

Usage: baselines.py [HEADER_FOLDER]
"""

import ctypes
import json
import mmap
import os
import sys
from pathlib import Path

import c_interface
import python_interface

import kvferry

FOLDER = Path(__file__).resolve().with_name("baselines")
HEADERS = Path(__file__).resolve().parents[3] / "include" / "kvferry"
LIBRARY = next(Path(kvferry.__file__).parent.glob("libkvferry.so.*"))
SAMPLE_AGENT = "sample"


def load(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def store(name, interface):
    """One entry to a line, so that a change reads well in a diff."""
    parts = []
    for part, entries in interface.items():
        lines = [f"  {json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries)]
        parts.append(f' "{part}": {{\n' + ",\n".join(lines) + "\n }")
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")


def version_of(metadata):
    return int.from_bytes(metadata[4:8], "little")


def make_sample():
    os.environ.update(UCX_NET_DEVICES="lo", KVFERRY_TCP_INTERFACES="lo")
    writable, read_only = mmap.mmap(-1, 1 << 16), mmap.mmap(-1, 1 << 12)
    address, length, _ = kvferry.Blocks.of(read_only).rows[0].tolist()
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(length), mmap.PROT_READ)
    with kvferry.Agent(SAMPLE_AGENT, backends=["UCX", "TCP"]) as agent:
        first = agent.register(writable)
        agent.register(read_only)
        return {
            "full": agent.metadata().hex(),
            "partial": agent.metadata(first).hex(),
            "writable": kvferry.Blocks.of(writable).rows.tolist(),
            "read_only": kvferry.Blocks.of(read_only).rows.tolist(),
        }


def main():
    headers = Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else HEADERS
    interfaces = {
        "c": (c_interface.describe(headers, LIBRARY), c_interface.breaks),
        "python": (python_interface.describe(), python_interface.breaks),
    }
    for name, (interface, breaks) in interfaces.items():
        if (FOLDER / f"{name}.json").exists() and (found := list(breaks(load(name), interface))):
            sys.exit("\n".join(["Programs would break, so nothing was recorded:", *found]))
    for name, (interface, _) in interfaces.items():
        store(name, interface)
    sample = make_sample()
    path = FOLDER / f"metadata-{version_of(bytes.fromhex(sample['full']))}.json"
    if not path.exists():
        path.write_text(json.dumps(sample) + "\n")


if __name__ == "__main__":
    main()
