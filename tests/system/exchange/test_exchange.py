"""Metadata exchange as NIXL's programs use it. The C tests beside this file go into more detail."""

import contextlib
import gc
import http.client
import http.server
import os
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.error
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from store_servers import KINDS, TIMEOUT_S, Etcd

import kvferry
from kvferry import nixl
from kvferry.nixl import _bindings as bindings

PUBLISHER = """
import os, sys
import numpy as np
from kvferry import nixl

agent = nixl.nixl_agent("owner", nixl.nixl_agent_config(True, True, 0, backends=["TCP"]))
pool = np.arange(256, dtype=np.uint8)
agent.register_memory([(pool.ctypes.data, pool.nbytes, 0, "")], "DRAM")
agent.send_local_metadata()
agent.fetch_remote_metadata("nobody")
if os.fork() == 0:
    sys.exit()
assert os.wait()[1] == 0
print(pool.ctypes.data, flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    for name in ("NIXL_ETCD_ENDPOINTS", "NIXL_ETCD_NAMESPACE", "NIXL_TCPSTORE_ENDPOINT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("KVFERRY_TCP_INTERFACES", "lo")
    monkeypatch.setenv("KVFERRY_LISTEN_ADDRESS", "127.0.0.1")


@pytest.fixture(params=["etcd", "tcpstore"])
def store(request, monkeypatch):
    with contextlib.closing(KINDS[request.param]()) as server:
        server.start()
        monkeypatch.setenv(server.setting, server.endpoint)
        yield server


on_etcd = pytest.mark.parametrize("store", ["etcd"], indirect=True)


@pytest.fixture
def join():
    """Makes agents that end with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda name, **more: stack.enter_context(
            kvferry.Agent(name, backends=["TCP"], **more)
        )


def make_agent(name):
    return nixl.nixl_agent(name, nixl.nixl_agent_config(backends=["TCP"]))


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def fetch(agent, peer, **where):
    agent.fetch_remote_metadata(peer, **where)
    eventually(lambda: agent.check_remote_metadata(peer))


@contextlib.contextmanager
def publisher():
    """Another process that has published, and forked. Gives it and the address of its memory."""
    command = [sys.executable, "-c", PUBLISHER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process, int(process.stdout.readline())
        finally:
            process.kill()


def test_reads_from_a_process_found_in_the_store(store):
    reader = make_agent("reader")
    pool = np.zeros(256, np.uint8)
    reader.register_memory([(pool.ctypes.data, pool.nbytes, 0, "")], "DRAM")
    with publisher() as (process, address):
        fetch(reader, "owner")
        ours = reader.get_xfer_descs([(pool.ctypes.data, 256, 0)], "DRAM")
        theirs = reader.get_xfer_descs([(address, 256, 0)], "DRAM")
        handle = reader.initialize_xfer("READ", ours, theirs, "owner")
        reader.transfer(handle)
        eventually(lambda: reader.check_xfer_state(handle) == "DONE")
        process.stdin.close()
        assert process.wait(TIMEOUT_S) == 0
    assert pool.tolist() == list(range(256))
    # The peer's exit takes nothing away that the program may still want to release.
    reader.release_xfer_handle(handle)
    reader.remove_remote_agent("owner")


def test_keys_are_nixls(store):
    owner, reader = make_agent("owner"), make_agent("reader")
    pool = np.zeros(64, np.uint8)
    descs = owner.register_memory([(pool.ctypes.data, pool.nbytes, 0, "")], "DRAM")
    owner.send_local_metadata()
    owner.send_partial_agent_metadata(descs, True, label="part")
    assert store.get(store.key("owner")) == owner.get_agent_metadata()
    assert store.get(store.key("owner", "part")) == owner.get_partial_agent_metadata(descs, True)

    fetch(reader, "owner", label="part")
    owner.invalidate_local_metadata()
    assert store.get(store.key("owner")) is None
    assert store.get(store.key("owner", "part")) is None
    eventually(lambda: not reader.check_remote_metadata("owner"))


@pytest.mark.parametrize("path", ["etcd", "tcpstore", "listener"])
def test_partial_metadata_tells_what_was_deregistered(path, monkeypatch):
    with contextlib.ExitStack() as stack:
        if path != "listener":
            server = stack.enter_context(contextlib.closing(KINDS[path]()))
            server.start()
            monkeypatch.setenv(server.setting, server.endpoint)
        config = nixl.nixl_agent_config(True, path == "listener", 0, backends=["TCP"])
        owner, reader = make_agent("owner"), nixl.nixl_agent("reader", config)
        pool = np.zeros((5, 64), np.uint8)
        rows = [reader.get_xfer_descs([(row.ctypes.data, 64, 0)], "DRAM") for row in pool]
        for i, row in enumerate(pool):
            descs = owner.register_memory([(row.ctypes.data, 64, 0, "")], "DRAM")
            if path == "listener":
                owner.send_partial_agent_metadata(descs, True, [], "127.0.0.1", reader.listen_port)
            else:
                owner.send_partial_agent_metadata(descs, True, label="part")
                reader.fetch_remote_metadata("owner", label="part")
                eventually(partial(reader.check_remote_metadata, "owner", rows[i]))
            known = [reader.check_remote_metadata("owner", each) for each in rows]
            assert set(np.flatnonzero(known)) == {0, i}
            if i:
                owner.deregister_memory(descs)
        del owner, reader


def test_takes_what_another_program_wrote_if_it_is_sound(store):
    owner, reader = make_agent("owner"), make_agent("reader")
    store.put(store.key("junk"), b"x" * 100)
    store.put(store.key("alias"), owner.get_agent_metadata())
    store.put(store.key("owner"), owner.get_agent_metadata())
    with pytest.raises(bindings.nixlMismatchError, match="'junk'"):
        fetch(reader, "junk")
    with pytest.raises(bindings.nixlNotFoundError, match="named 'owner'"):
        fetch(reader, "alias")
    assert not reader.check_remote_metadata("owner")
    fetch(reader, "owner")


def test_the_typed_api_publishes_fetches_and_withdraws(store, join):
    owner, reader = join("owner"), join("reader")
    shared, other, received = bytearray(b"kv"), bytearray(2), bytearray(2)
    registration = owner.register(shared)
    owner.register(other)
    reader.register(received)
    owner.publish(registration, label="part")
    reader.fetch("owner", label="part")
    reader.read(received, "owner", kvferry.Blocks.of(shared)).wait(TIMEOUT_S)
    assert received == b"kv"
    with pytest.raises(kvferry.NotFoundError):
        reader.prepare(kvferry.Blocks.of(other), peer="owner")

    owner.publish()
    reader.fetch("owner")
    reader.prepare(kvferry.Blocks.of(other), peer="owner")
    assert store.get(store.key("owner"))
    owner.withdraw()
    assert not store.get(store.key("owner"))


def test_idle_threads_sleep(store, join):
    gc.collect()  # Earlier tests' agents would still be looking for their stores.
    owner, reader = join("owner", listen=0), join("reader")
    owner.publish()
    reader.fetch("owner")
    names = {"kvf-listener", "kvf-fetch", "kvf-publish", "kvf-follow"}
    threads = {}
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            threads[task] = (task / "comm").read_text().strip()
    assert names <= set(threads.values())

    def activity():
        """Their CPU time, and how often they were switched out."""
        return [
            (
                (task / "stat").read_text().split()[13:15],
                re.findall(r"ctxt_switches:.*", (task / "status").read_text()),
            )
            for task, name in threads.items()
            if name in names
        ]

    def sleep_through_a_second():
        try:
            before = activity()
            time.sleep(1)
            return activity() == before
        except OSError:
            # libcurl's short-lived resolver threads bear the name of the thread that made them.
            for task in [task for task in threads if not task.exists()]:
                del threads[task]
            return False

    eventually(sleep_through_a_second)


@on_etcd
def test_namespace_and_marker(store, monkeypatch, join):
    monkeypatch.setenv("NIXL_ETCD_NAMESPACE", "/job")
    owner = join("owner")
    owner.publish()
    entries = store.entries()
    assert join("reader").add_peer(entries.pop("/job/owner/%addresses")) == "owner"
    assert entries == {"/job/owner/": b"", "/job/owner/metadata": owner.metadata()}
    owner.withdraw()
    assert store.entries() == {}


@on_etcd
def test_only_a_crashed_agents_keys_expire(store, monkeypatch):
    monkeypatch.setenv("KVFERRY_ETCD_LEASE_S", "5")
    reader, live = make_agent("reader"), make_agent("live")
    live.send_local_metadata()
    fetch(reader, "live")
    with publisher():
        fetch(reader, "owner")
    eventually(lambda: not reader.check_remote_metadata("owner"))
    assert set(store.entries()) == {
        store.key("live", label) for label in ("", "%addresses", "metadata")
    }
    assert reader.check_remote_metadata("live")


@on_etcd
def test_an_agent_that_outslept_its_lease_publishes_again(store, monkeypatch):
    monkeypatch.setenv("KVFERRY_ETCD_LEASE_S", "3")
    with publisher() as (process, _):
        os.kill(process.pid, signal.SIGSTOP)
        eventually(lambda: not store.entries())
        os.kill(process.pid, signal.SIGCONT)
        eventually(lambda: store.get(store.key("owner")))
        fetch(make_agent("reader"), "owner")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_cluster_may_lose_the_member_in_use(monkeypatch, fault):
    monkeypatch.setenv("KVFERRY_ETCD_LEASE_S", "15")
    with contextlib.ExitStack() as stack:
        members = [stack.enter_context(contextlib.closing(Etcd())) for _ in range(3)]
        for member in members:
            member.cluster = ",".join(other.membership for other in members)
            member.launch()
        for member in members:
            member.start()
        monkeypatch.setenv(Etcd.setting, ",".join(member.endpoint for member in members))
        reader, live, quitter = map(make_agent, ("reader", "live", "quitter"))
        for agent in (live, quitter):
            agent.send_local_metadata()
            fetch(reader, agent.name)

        members[0].process.send_signal(fault)

        def invalidates():
            with contextlib.suppress(bindings.nixlRemoteDisconnectError):  # during an election
                quitter.invalidate_local_metadata()
                return True

        eventually(invalidates)
        eventually(lambda: not reader.check_remote_metadata("quitter"))
        assert reader.check_remote_metadata("live")
        assert members[1].get(members[1].key("live")) == live.get_agent_metadata()


@on_etcd
def test_a_learner_is_passed_over(store, monkeypatch, join):
    with contextlib.closing(Etcd()) as learner:
        store.call(
            "cluster/member/add", peerURLs=[f"http://{learner.peer_endpoint}"], isLearner=True
        )
        learner.cluster = f"{store.membership},{learner.membership}"
        learner.launch("--initial-cluster-state=existing")

        def refuses():
            try:
                learner.entries()
            except OSError as error:
                return isinstance(error, urllib.error.HTTPError) and b"learner" in error.read()

        eventually(refuses)
        monkeypatch.setenv(Etcd.setting, f"{learner.endpoint},{store.endpoint}")
        owner = join("owner")
        owner.publish()
        assert store.get(store.key("owner")) == owner.metadata()


@on_etcd
def test_a_full_or_locked_etcd_is_named_with_its_cause(store, join):
    owner, reader = join("owner"), join("reader")
    owner.publish()
    store.call("maintenance/alarm", action="ACTIVATE", alarm="NOSPACE", memberID=1)
    with pytest.raises(kvferry.BackendError, match=r"space exceeded.*disarm its alarm"):
        owner.publish()
    store.call("maintenance/alarm", action="DEACTIVATE", alarm="NOSPACE", memberID=1)

    store.call("auth/user/add", name="root", password="for this test")
    store.call("auth/role/add", name="root")
    store.call("auth/user/grant", user="root", role="root")
    store.call("auth/enable")
    with pytest.raises(kvferry.BackendError, match="authentication enabled"):
        owner.publish()
    with pytest.raises(kvferry.BackendError, match="authentication enabled"):
        reader.fetch("owner")


def test_https_needs_a_trusted_certificate(monkeypatch, join):
    with contextlib.closing(Etcd()) as etcd:
        etcd.launch("--auto-tls", scheme="https")
        monkeypatch.setenv(Etcd.setting, f"https://{etcd.endpoint}")
        owner = join("owner")

        def is_refused():
            with pytest.raises(kvferry.Error) as failure:
                owner.withdraw()
            return "certificate" in str(failure.value)

        eventually(is_refused)


@on_etcd
@pytest.mark.parametrize("ending", ["withdraw", "close"])
def test_a_takeover_just_before_the_deletion_keeps_its_keys(store, monkeypatch, join, ending):
    theirs = {store.key("owner", ""): b"", store.key("owner"): b"a successor's"}
    armed = threading.Event()

    class Gateway(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if armed.is_set() and self.path.endswith(("/txn", "/deleterange")):
                armed.clear()
                store.call("lease/grant", ID=7, TTL=TIMEOUT_S)
                for key, value in theirs.items():
                    store.call("kv/put", key=key.encode(), value=value, lease=7)
            with contextlib.closing(http.client.HTTPConnection(store.endpoint)) as etcd:
                etcd.request("POST", self.path, body)
                answer = etcd.getresponse()
                self.send_response(answer.status)
                self.end_headers()
                self.wfile.write(answer.read())

    with http.server.HTTPServer(("127.0.0.1", 0), Gateway) as gateway:
        threading.Thread(target=gateway.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv(store.setting, f"127.0.0.1:{gateway.server_port}")
        owner = join("owner")
        owner.publish()
        armed.set()
        getattr(owner, ending)()
        eventually(lambda: not armed.is_set())
        owner.close()
        gateway.shutdown()
    assert theirs.items() <= store.entries().items()
