"""A prefill or a decode server in NIXL's interface: pod_worker.py MODULE ROLE PORT OPTIONS.

Decode finds prefill by its Service's name, reads its cache and checks it. Each prints a line when
it has started, and its outcome as JSON. It needs nothing but MODULE.
"""

import ctypes
import importlib
import json
import os
import random
import sys
import tempfile
import time

BLOCK_BYTES, BLOCKS = 16 << 10, 256
CACHE_BYTES = BLOCK_BYTES * BLOCKS
TIMEOUT_S = 100


def until(result):
    give_up = time.monotonic() + TIMEOUT_S
    while not (value := result()):
        if time.monotonic() > give_up:
            raise TimeoutError
        time.sleep(0.005)
    return value


def receive(agent, peer):
    return until(lambda: agent.get_new_notifs().get(peer))[0]


def blocks_at(agent, address):
    order = random.Random(2).sample(range(BLOCKS), BLOCKS)
    return agent.get_xfer_descs(
        [(address + n * BLOCK_BYTES, BLOCK_BYTES, 0) for n in order], "DRAM"
    )


def prefill(agent, address, cache, port):
    ctypes.memmove(address, cache, CACHE_BYTES)
    receive(agent, "decode")
    # The listener may have answered before the cache was registered.
    agent.send_notif("decode", b"%d " % address + agent.get_agent_metadata())
    return {"notification": receive(agent, "decode").decode()}


def decode(agent, address, cache, port):
    agent.fetch_remote_metadata("prefill", "prefill", port)
    until(lambda: agent.check_remote_metadata("prefill"))
    agent.send_local_metadata("prefill", port)
    agent.send_notif("prefill", b"where?")
    their_address, metadata = receive(agent, "prefill").split(b" ", 1)
    agent.add_remote_agent(metadata)
    theirs = blocks_at(agent, int(their_address))
    request = agent.initialize_xfer("READ", blocks_at(agent, address), theirs, "prefill", b"read")
    agent.transfer(request)
    until(lambda: agent.check_xfer_state(request) == "DONE")
    report = agent.get_xfer_telemetry(request)
    agent.release_xfer_handle(request)
    return {
        "intact": ctypes.string_at(address, CACHE_BYTES) == cache,
        "route": report.route,
        "reason": report.routeReason,
    }


def surroundings(nixl):
    try:
        tempfile.gettempdir()
        can_write = True
    except FileNotFoundError:
        can_write = False
    implementation = nixl.nixl_agent.__module__
    return {"implementation": implementation, "user": os.getuid(), "can_write": can_write}


def main(module, role, port, options):
    nixl = importlib.import_module(module)
    config = nixl.nixl_agent_config(
        enable_listen_thread=role == "prefill",
        listen_port=port,
        capture_telemetry=True,
        backends=[options.get("backend", "UCX")],
    )
    agent = nixl.nixl_agent(role, config)
    own = ctypes.create_string_buffer(CACHE_BYTES)
    allocates = options.get("allocate")
    address = nixl.malloc_passthru(CACHE_BYTES) if allocates else ctypes.addressof(own)
    agent.register_memory([(address, CACHE_BYTES, 0, "")], "DRAM")
    print("started", flush=True)
    work = prefill if role == "prefill" else decode
    outcome = work(agent, address, random.Random(1).randbytes(CACHE_BYTES), port)
    print(json.dumps(outcome | surroundings(nixl)), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), json.loads(sys.argv[4]))
