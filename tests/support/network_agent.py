"""One end of a transfer: network_agent.py BACKENDS for a target, and its line too to initiate."""

import json
import sys

import numpy as np

import kvferry

POOL_BYTES = 1 << 20


def serve(backends):
    pool = np.zeros(POOL_BYTES, np.uint8)
    with kvferry.Agent("target", backends=backends) as agent, agent.register(pool):
        print(json.dumps([agent.metadata().hex(), pool.ctypes.data]), flush=True)
        sys.stdin.read()


def initiate(backends, metadata, address):
    sent = np.random.default_rng(1).integers(256, size=POOL_BYTES, dtype=np.uint8)
    returned = np.zeros_like(sent)
    remote = kvferry.Blocks([(address, POOL_BYTES, 0)])
    with kvferry.Agent("initiator", backends=backends) as agent, agent.register(sent, returned):
        for move, local in (agent.write, sent), (agent.read, returned):
            peer = agent.add_peer(bytes.fromhex(metadata))
            try:
                with move(local, peer, remote) as request:
                    request.wait()
                    report = request.report()
            except kvferry.DisconnectedError as error:
                return {"error": str(error)}
            agent.remove_peer(peer)  # so that the READ has to find its way too
    assert np.array_equal(sent, returned)
    return {"backend": report.backend, "route": report.route, "reason": report.route_reason}


if __name__ == "__main__":
    if len(sys.argv) == 2:
        serve(json.loads(sys.argv[1]))
    else:
        print(json.dumps(initiate(json.loads(sys.argv[1]), *json.loads(sys.argv[2]))))
