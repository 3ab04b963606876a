"""Writes and reads 10 GiB in one request each, and prints by how many MiB the process grew.

Usage: storage_footprint.py FOLDER, or with OBJ for the store that the AWS variables name.
"""

import json
import resource
import sys
import tempfile

import numpy as np

import kvferry

BLOCK, BLOCKS = 1 << 20, 10 << 10


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(place: str) -> None:
    pool = np.ones((64, BLOCK), np.uint8)
    with (
        kvferry.Agent("bench", backends=["OBJ" if place == "OBJ" else "POSIX"]) as agent,
        tempfile.TemporaryFile(dir=None if place == "OBJ" else place) as file,
    ):
        agent.register(pool)
        is_object = place == "OBJ"
        stored = (
            agent.register_object("kvferry-bench/large") if is_object else agent.register_file(file)
        )
        local = kvferry.Blocks([(pool[i % len(pool)].ctypes.data, BLOCK, 0) for i in range(BLOCKS)])
        before = peak_mib()
        for start in (agent.write, agent.read):
            start(local, "bench", stored.blocks(BLOCK, BLOCKS)).wait()
        print(json.dumps({"growth": peak_mib() - before}))


if __name__ == "__main__":
    main(sys.argv[1])
