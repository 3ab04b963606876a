"""Reads an array from another process, checks it, and prints how it went as JSON.

Both processes first execute the argument, if there is one.
"""

import dataclasses
import json
import multiprocessing
import re
import sys
import time
from pathlib import Path

NBYTES = 1 << 20
TIMEOUT_S = 120
PACKETS = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts")
NETWORK_LIBRARY = r"/\S+/lib(?:uc[mpst][-_.]|ibverbs|rdmacm|mlx5|nl-|\w+-rdmav)[^/\s]*$"

prelude = {}
exec(sys.argv[1] if len(sys.argv) > 1 else "", prelude)

import numpy as np  # noqa: E402

import kvferry  # noqa: E402


def content():
    return np.arange(NBYTES // 4, dtype=np.uint32)


def soft_roce_packets():
    time.sleep(0.1)  # the kernel caches its counters for a moment
    return int(PACKETS.read_text()) if PACKETS.exists() else 0


def serve(pipe):
    cache = content()
    with kvferry.Agent("holder") as agent, agent.register(cache):
        pipe.send((agent.metadata(), kvferry.Blocks.of(cache)))
        pipe.recv()


def main():
    pipe, theirs = multiprocessing.Pipe()
    holder = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,), daemon=True)
    holder.start()
    theirs.close()
    metadata, remote = pipe.recv()

    cache = np.zeros_like(content())
    with kvferry.Agent("reader") as agent, agent.register(cache):
        before = soft_roce_packets()
        with agent.read(cache, agent.add_peer(metadata), remote) as request:
            request.wait(TIMEOUT_S)
            report = dataclasses.asdict(request.report())
        report["packets"] = soft_roce_packets() - before
        maps = Path("/proc/self/maps").read_text()
        report["libraries"] = sorted(set(re.findall(NETWORK_LIBRARY, maps, re.MULTILINE)))
    pipe.send("done")
    holder.join(TIMEOUT_S)
    assert holder.exitcode == 0
    assert np.array_equal(cache, content())
    print(json.dumps(report))


if __name__ == "__main__":
    main()
