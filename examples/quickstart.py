"""Reads an array out of another process."""

import multiprocessing
import os
from multiprocessing.connection import Connection

import numpy as np

import kvferry


def serve(pipe: Connection) -> None:
    cache = np.arange(1_000_000, dtype=np.float32)
    with kvferry.Agent("prefill") as agent, agent.register(cache):
        pipe.send((agent.metadata(), kvferry.Blocks.of(cache)))
        print(agent.receive(timeout=60))


def main() -> None:
    pipe, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,)).start()
    theirs.close()
    metadata, remote = pipe.recv()

    cache = np.zeros(1_000_000, dtype=np.float32)
    with kvferry.Agent("decode") as agent, agent.register(cache):
        peer = agent.add_peer(metadata)
        with agent.read(cache, peer, remote, notify=b"got it") as request:
            request.wait()
            print(f"read {cache.nbytes} bytes by {request.report().route}; last: {cache[-1]}")


if __name__ == "__main__":
    # Both ends are on this machine. Leave these two out to reach other hosts.
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    os.environ.setdefault("KVFERRY_TCP_INTERFACES", "lo")
    main()
