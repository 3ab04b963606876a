"""Lets kvferry meet NVIDIA's NIXL in each way, and prints what kvferry said, as JSON.

Run it in a network namespace: NIXL's listener takes every address.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from installations import NIXL_PYTHON
from store_servers import KINDS, TIMEOUT_S

import kvferry
from kvferry import nixl

THEIR_PORT = 7000
THEIRS = ("127.0.0.1", THEIR_PORT)

NVIDIA = """
import sys
from nixl._api import nixl_agent, nixl_agent_config

agents = []
def start(name, port, **more):
    agents.append(nixl_agent(name, nixl_agent_config(True, True, port, **more)))
for line in sys.stdin:
    print("answer", repr(eval(line)), flush=True)
"""


@contextlib.contextmanager
def nvidia():
    """Gives a function that evaluates an expression in a process of NVIDIA's NIXL."""

    def ask(expression):
        print(expression, file=process.stdin, flush=True)
        return next(eval(line[7:]) for line in process.stdout if line.startswith("answer "))

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([NIXL_PYTHON, "-c", NVIDIA], text=True, **pipes) as process:
        try:
            yield ask
        finally:
            process.kill()


def complaint(call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def as_client(ask):
    blob = ask("agents[0].get_agent_metadata()")
    drop_in = nixl.nixl_agent("drop-in", nixl.nixl_agent_config(backends=["TCP"]))
    said = {"add_remote_agent": complaint(drop_in.add_remote_agent, blob)}
    listed = ask("agents[0].get_serialized_descs(agents[0].get_xfer_descs([(64, 8, 0)], 'DRAM'))")
    said["descriptors"] = list(drop_in.deserialize_descs(listed))

    plain = kvferry.Agent("plain", backends=["TCP"])
    said["add_peer"] = complaint(plain.add_peer, blob)
    said["fetch"] = complaint(plain.fetch, "theirs", at=THEIRS)
    ask(f"start('bare', {THEIR_PORT - 1}, backends=[])")
    said["fetch with no backend"] = complaint(plain.fetch, "bare", at=("127.0.0.1", THEIR_PORT - 1))
    os.environ["KVFERRY_SECRET"] = "only the kvferry end knows this"
    guarded = kvferry.Agent("guarded", backends=["TCP"], listen=0)
    del os.environ["KVFERRY_SECRET"]
    with ThreadPoolExecutor(3) as pool:  # Each waits for NIXL's silence.
        calls = {
            "publish": pool.submit(complaint, plain.publish, at=THEIRS),
            "withdraw": pool.submit(complaint, plain.withdraw, at=THEIRS),
            "fetch with a secret": pool.submit(complaint, guarded.fetch, "theirs", at=THEIRS),
        }
    return said | {name: call.result() for name, call in calls.items()}


def as_listener(ask, log):
    said = {}
    for call, arguments in (
        ("send_local_metadata", ""),
        ("fetch_remote_metadata", "'ours', "),
        ("invalidate_local_metadata", ""),
    ):
        with kvferry.Agent("ours", backends=["TCP"], listen=0) as agent:
            with kvferry.Agent("friend", backends=["TCP"]) as friend:
                friend.fetch("ours", at=("127.0.0.1", agent.listen_port))
            assert "was called by" not in log.read()
            ask(f"agents[0].{call}({arguments}'127.0.0.1', {agent.listen_port})")
            deadline = time.monotonic() + TIMEOUT_S / 4
            said[call] = ""
            while not said[call].endswith("\n") and time.monotonic() < deadline:
                time.sleep(0.02)
                said[call] += log.read()
    return said


def through_store(ask, kind, port):
    with contextlib.closing(KINDS[kind]()) as store:
        store.start()
        os.environ[store.setting] = store.endpoint
        ask(f"__import__('os').environ.update({store.setting}={store.endpoint!r})")
        ask(f"start({kind!r}, {port})")
        ask("agents[-1].send_local_metadata()")
        with kvferry.Agent("reader", backends=["TCP"]) as agent:
            said = complaint(agent.fetch, kind)
        del os.environ[store.setting]
        ask(f"__import__('os').environ.pop({store.setting!r})")
        return said


def main():
    with tempfile.NamedTemporaryFile() as log, open(log.name) as lines, nvidia() as ask:
        ask(f"start('theirs', {THEIR_PORT})")
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            said = as_client(ask) | as_listener(ask, lines)
        finally:
            os.dup2(stderr, 2)
        for port, kind in enumerate(sys.argv[1:], THEIR_PORT + 1):
            said[kind] = through_store(ask, kind, port)
    print(json.dumps(said))


if __name__ == "__main__":
    main()
