"""A process that runs the functions of this module for a test, which confines it."""

import ctypes
import faulthandler
import json
import os
import resource
import signal
import sys
import threading
from pathlib import Path

import confinements
import numpy as np
from numpy.random import default_rng

import kvferry

TIMEOUT_S = 120
POOL_BYTES = 2 << 20
BLOCK_BYTES = 32 << 10
BACKENDS = {"shared_memory": "TCP", "tcp": "TCP", "ucx": "UCX", "spray": "SPRAY", "posix": "POSIX"}

kept = []


def confine(name):
    kvferry.backends()  # another user may not be able to read the installation
    getattr(confinements, name)()


def set_variables(variables):
    os.environ.update(variables)


def open_agent(name, route, listen=None, **options):
    os.environ["KVFERRY_SAME_HOST"] = "1" if route == "shared_memory" else "0"
    agent = kvferry.Agent(
        name, backends={BACKENDS[route]: options}, stall_timeout=TIMEOUT_S, listen=listen
    )
    pool = np.zeros(POOL_BYTES, np.uint8)
    agent.register(pool)
    return agent, pool


def serve(route):
    """Returns a rendezvous message for `move()`."""
    agent, pool = open_agent("target", route, listen=("127.0.0.1", 0))
    kept.append(agent)
    rows = kvferry.Blocks.of(pool, block_bytes=BLOCK_BYTES).rows.tolist()
    return {"port": agent.listen_port, "metadata": agent.metadata().hex(), "rows": rows}


def reach(agent, rendezvous, file=None):
    """Returns the peer's name and blocks. Without a rendezvous message they are those of a file."""
    if rendezvous:
        if rendezvous["port"]:
            agent.fetch("target", at=("127.0.0.1", rendezvous["port"]))
        else:
            agent.add_peer(bytes.fromhex(rendezvous["metadata"]))
        return "target", kvferry.Blocks(rendezvous["rows"])
    stored = agent.register_file(file or os.memfd_create("cache"))
    return agent.name, stored.blocks(BLOCK_BYTES, POOL_BYTES // BLOCK_BYTES)


def write_and_read_back(agent, pool, peer, theirs):
    ours = kvferry.Blocks.of(pool, block_bytes=BLOCK_BYTES)
    pool[:] = sent = np.frombuffer(default_rng(os.getpid()).bytes(POOL_BYTES), np.uint8)
    agent.write(ours, peer, theirs).wait(TIMEOUT_S)
    pool[:] = 0
    request = agent.read(ours, peer, theirs)
    request.wait(TIMEOUT_S)
    assert np.array_equal(pool, sent)
    return {"route": request.report().route, "reason": request.report().route_reason}


def move(route, rendezvous, options=None, file=None):
    """Returns the route taken and its reason, or the error."""
    try:
        agent, pool = open_agent("initiator", route, **(options or {}))
        with agent:
            return write_and_read_back(agent, pool, *reach(agent, rendezvous, file))
    except kvferry.Error as error:
        return {"error": str(error)}


def move_with_few_files(count, route, rendezvous):
    """Without a fetch, which would keep trying for seconds."""
    file = os.memfd_create("cache")
    before = confinements.allow_more_files(count)
    try:
        return move(route, rendezvous and rendezvous | {"port": None}, file=file)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
        os.close(file)


def allow_more_files(count):
    kept.append(confinements.allow_more_files(count))


def allow_all_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, kept.pop())


def move_around_a_fork(route, rendezvous):
    """Forks during a request. The child is refused the parent's agent, and uses one of its own."""
    agent, pool = open_agent("parent", route)
    with agent:
        peer, theirs = reach(agent, rendezvous)
        request = agent.write(kvferry.Blocks.of(pool, block_bytes=BLOCK_BYTES), peer, theirs)
        from_child, to_parent = os.pipe()
        may_start, go = os.pipe()
        if (child := os.fork()) == 0:
            os.read(may_start, 1)
            report = {"refusals": [error_of(request.done), error_of(agent.metadata)]}
            os.write(to_parent, json.dumps(report | move(route, rendezvous)).encode())
            sys.exit()
        os.close(to_parent)
        request.wait(TIMEOUT_S)
        os.write(go, b"!")
        report = json.loads(os.read(from_child, 1 << 16))
        report["exit_status"] = os.waitpid(child, 0)[1]
        return report, write_and_read_back(agent, pool, peer, theirs)


def error_of(call):
    try:
        call()
    except (kvferry.Error, KeyboardInterrupt) as error:
        return f"{type(error).__name__}: {error}"
    return None


def meet(route, rendezvous):
    agent, pool = open_agent("initiator", route)
    kept.append((agent, pool, *reach(agent, rendezvous)))


def move_to_the_last_met():
    try:
        return write_and_read_back(*kept[-1])
    except kvferry.Error as error:
        return {"error": str(error)}


def start_requests(count):
    """On every connection. Nothing is left to wait for them, or to close their agents."""
    for agent, pool, peer, theirs in list(kept):
        ours = kvferry.Blocks.of(pool, block_bytes=BLOCK_BYTES)
        starts = [agent.read, agent.write] * (count // 2)
        kept.append([start(ours, peer, theirs) for start in starts])
        threading.Thread(target=error_of, args=(kept[-1][-1].wait,), daemon=True).start()


def press_ctrl_c_during_waits(silent_port):
    """The target is frozen, and nobody answers at the port."""
    agent, pool, peer, theirs = kept[-1]
    request = agent.read(kvferry.Blocks.of(pool, block_bytes=BLOCK_BYTES), peer, theirs)
    kept.append(request)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    outcomes = []
    silent = ("127.0.0.1", silent_port)
    for wait in (request.wait, agent.receive, lambda: agent.fetch("nobody", at=silent)):
        key = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
        outcomes.append(error_of(lambda key=key, wait=wait: (key.start(), wait())))
    return outcomes


def finish_request():
    kept.pop().wait(TIMEOUT_S)
    return write_and_read_back(*kept.pop())


def signal_handling():
    """What the kernel has for each signal, the thread's alternate stack, and its mask."""
    libc = ctypes.CDLL(None)
    handling = {"mask": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, []))}
    for number in signal.valid_signals():
        action = ctypes.create_string_buffer(256)
        libc.sigaction(number, None, action)
        handling[number] = action.raw[:8].hex()
    stack = (ctypes.c_size_t * 3)()
    libc.sigaltstack(None, stack)
    return handling | {"stack": stack[0]}


def handle_signals():
    faulthandler.enable()
    signal.signal(signal.SIGHUP, lambda *_: None)


def cpus_of_progress_threads():
    tasks = Path("/proc/self/task").iterdir()
    ours = [task for task in tasks if (task / "comm").read_text().startswith("kvf")]
    return [len(os.sched_getaffinity(int(task.name))) for task in ours]


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # UCX logs to stdout
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), file=answers)
    confinements.stop_interrupting()


if __name__ == "__main__":
    main()
