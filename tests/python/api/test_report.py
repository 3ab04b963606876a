"""A request's report on the routes within a host, and the timeline."""

import fcntl
import json
import os
import signal
import stat
import subprocess
import sys
import threading
import time
from collections import defaultdict

import numpy as np
import pytest

import kvferry

MIB = 1 << 20
PHASES = ["queued", "connecting", "wire", "peer", "gpu"]
TARGET = """
import json, sys, numpy as np, kvferry
pool = np.zeros(16 << 20, np.uint8)
with kvferry.Agent("target", backends={"TCP": {"num_workers": 2}}) as agent, agent.register(pool):
    print(json.dumps([agent.metadata().hex(), pool.ctypes.data]), flush=True)
    sys.stdin.read()
"""
MOVER = """
import sys, numpy as np, kvferry
pool = np.zeros((2, 4096), np.uint8)
with kvferry.Agent(sys.argv[1], backends=["TCP"]) as agent, agent.register(pool):
    for _ in range(int(sys.argv[2])):
        agent.write(pool[0], agent.name, kvferry.Blocks.of(pool[1])).wait()
    print(flush=True)
    sys.stdin.read()
"""


def checked(request):
    report = request.report()
    assert sum(getattr(report, f"{phase}_ns") for phase in PHASES) == report.elapsed_ns
    assert report.bytes_done <= report.nbytes
    assert report.bottleneck.endswith(".")
    return report


def await_true(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def start():
    processes = []

    def start(script, *arguments):
        command = [sys.executable, "-c", script, *map(str, arguments)]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.parametrize("operation", ["read", "write"])
@pytest.mark.parametrize("route", ["self", "shared_memory", "mapped", "relay"])
def test_phases_add_up_while_stripes_run_and_afterwards(monkeypatch, route, operation):
    monkeypatch.setenv("KVFERRY_SAME_HOST", str(int(route != "relay")))
    make = kvferry.allocate if route == "mapped" else bytearray
    ours, theirs = make(16 * MIB), make(16 * MIB)
    backends = {"TCP": {"num_workers": 3}}
    with (
        kvferry.Agent("a", backends=backends) as agent,
        kvferry.Agent("b", backends=backends) as other,
    ):
        owner = agent if route == "self" else other
        kept = [agent.register(ours), owner.register(theirs)]
        peer = "a" if route == "self" else agent.add_peer(other.metadata())
        request = getattr(agent, operation)(ours, peer, kvferry.Blocks.of(theirs), notify=b"done")
        request.wait()
        assert (checked(request).connecting_ns > 0) == (route != "self")

        reports, done = [], threading.Event()
        watcher = threading.Thread(
            target=lambda: reports.extend(request.report() for _ in iter(done.is_set, True))
        )
        watcher.start()
        try:
            deadline = time.monotonic() + 60
            while not any(0 < one.bytes_done < one.nbytes for one in reports[-1000:]):
                assert time.monotonic() < deadline
                request.repost()
                request.wait()
                assert checked(request).bytes_done == 16 * MIB
        finally:
            done.set()
            watcher.join()
        for one in reports:
            assert sum(getattr(one, f"{phase}_ns") for phase in PHASES) == one.elapsed_ns
        del kept


@pytest.mark.parametrize("operation", ["read", "write"])
@pytest.mark.parametrize("length", [4096, 16 * MIB])
def test_a_stopped_target_on_this_host(start, monkeypatch, operation, length):
    monkeypatch.setenv("KVFERRY_SAME_HOST", "1")
    target = start(TARGET)
    metadata, address = json.loads(target.stdout.readline())
    pool = np.zeros(length, np.uint8)
    with (
        kvferry.Agent("initiator", backends={"TCP": {"num_workers": 2}}) as agent,
        agent.register(pool),
    ):
        peer = agent.add_peer(bytes.fromhex(metadata))
        remote = kvferry.Blocks([(address, length, 0)])
        request = getattr(agent, operation)(pool, peer, remote, notify=b"done")
        request.wait()
        target.send_signal(signal.SIGSTOP)
        os.waitpid(target.pid, os.WUNTRACED)
        request.repost()
        await_true(lambda: checked(request).peer_ns > max(3e8, checked(request).elapsed_ns * 0.8))
        assert (checked(request).bottleneck_kind, checked(request).bytes_done) == ("peer", 0)
        target.send_signal(signal.SIGCONT)
        request.wait()
        report = checked(request)
        assert report.peer_ns > 2.5e8, report
        assert (report.bytes_done, report.elapsed_ns) == (length, report.transfer_ns)


def test_a_peer_that_never_answers_the_handshake(start):
    target = start(TARGET)
    metadata, address = json.loads(target.stdout.readline())
    target.send_signal(signal.SIGSTOP)
    os.waitpid(target.pid, os.WUNTRACED)
    pool = np.zeros(4096, np.uint8)
    with kvferry.Agent("initiator", backends=["TCP"]) as agent, agent.register(pool):
        peer = agent.add_peer(bytes.fromhex(metadata))
        request = agent.read(pool, peer, kvferry.Blocks([(address, 4096, 0)]))
        await_true(lambda: checked(request).connecting_ns > 0.9 * checked(request).elapsed_ns > 3e8)
        before = checked(request)
        time.sleep(0.02)  # the worker sleeps too, since only a report would wake it
        request.cancel()
        after = checked(request)
        assert after.connecting_ns >= before.connecting_ns + 2e7
        assert (after.bottleneck_kind, after.bytes_done) == ("connecting", 0)


def test_storage_counts_as_the_peer(tmp_path):
    pool = np.ones(8 * MIB, np.uint8)
    (tmp_path / "cache").write_bytes(bytes(pool.nbytes))
    with kvferry.Agent("a", backends=["POSIX"]) as agent, agent.register(pool):
        stored = agent.register_file(tmp_path / "cache")
        request = agent.read(pool, "a", stored.blocks(pool.nbytes))
        request.wait()
        report = checked(request)
    assert report.peer_ns > 0 == report.wire_ns == report.connecting_ns
    assert report.bottleneck_kind in ("storage", "queue", "none")


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFERRY_TRACE_FILE", str(tmp_path / "trace.json"))
    return tmp_path / "trace.json"


def requests_in(trace):
    """By agent, each request's slices as (name, start, end) in ns, the whole request last."""
    events = json.loads(trace.read_text() + "]")
    names = {one["pid"]: one["args"]["name"] for one in events if one["name"] == "process_name"}
    begun, found = defaultdict(list), defaultdict(lambda: defaultdict(list))
    for event in (one for one in events if one["ph"] in "be"):
        key, at = (event["pid"], event["id2"]["local"]), round(event["ts"] * 1000)
        if event["ph"] == "b":
            begun[key].append((event["name"], at))
        else:
            found[names[event["pid"]]][key].append((*begun[key].pop(), at))
    assert not any(begun.values())
    return {name: list(requests.values()) for name, requests in found.items()}


def move_once(agent):
    pool = np.zeros((2, 4096), np.uint8)
    with agent.register(pool), agent.write(pool[0], agent.name, kvferry.Blocks.of(pool[1])) as one:
        one.wait()
        return one.report()


def test_the_timeline_agrees_with_the_report(trace):
    name = 'a "name"\\\n}'
    with kvferry.Agent(name, backends=["TCP"]) as agent:
        report = move_once(agent)
    ((*phases, (title, begin, end)),) = requests_in(trace)[name]
    assert (title, begin) == (f"WRITE to {name}", report.start_ns)
    assert 0 < sum(stop - start for _, start, stop in phases) == end - begin <= report.transfer_ns
    assert {phase for phase, *_ in phases} <= {"queued", "on the wire"}
    assert stat.S_IMODE(trace.stat().st_mode) == 0o600


def test_killed_processes_share_a_timeline(start, trace):
    movers = [start(MOVER, name, 300) for name in "abc"]
    for mover in movers:
        mover.stdout.readline()
    await_true(lambda: trace.read_text().count('"bottleneck"') == 900)
    with trace.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        for mover in movers:
            mover.kill()
            mover.wait()
        assert [len(requests_in(trace)[name]) for name in "abc"] == [300] * 3
        file.write(',\n{"ph":"b","args":{"name":"cut }} short"}')
    with kvferry.Agent("d", backends=["TCP"]) as agent:
        move_once(agent)
    assert [len(requests_in(trace)[name]) for name in "abcd"] == [300, 300, 300, 1]


def test_a_file_that_hangs_holds_no_request_up(start, trace):
    with trace.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        mover = start(MOVER, "a", 10000)
        assert mover.stdout.readline()
        assert not trace.stat().st_size
    await_true(lambda: trace.read_text().endswith("}}") and "dropped" in trace.read_text()[-200:])
    dropped = json.loads(trace.read_text() + "]")[-1]["args"]["count"]
    assert dropped + len(requests_in(trace)["a"]) == 10000


def test_the_timeline_stops_at_its_limit(trace, monkeypatch, capfd):
    monkeypatch.setenv("KVFERRY_TRACE_MIB", "1")
    with kvferry.Agent("a", backends=["TCP"]) as agent:
        for _ in range(3000):
            move_once(agent)
    assert MIB // 2 < trace.stat().st_size <= MIB
    assert requests_in(trace)["a"]
    assert "KVFERRY_TRACE_MIB" in capfd.readouterr().err


def test_a_full_disk_leaves_whole_events(start, trace):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100000, 100000))"
    mover = start(limit + MOVER, "a", 1000)
    mover.stdout.readline()
    mover.communicate()
    assert mover.returncode == 0
    assert 0 < len(requests_in(trace)["a"]) < 1000


@pytest.mark.parametrize("name", ["missing/trace.json", ".", "fifo", "link", "notes"])
def test_a_bad_path_fails_the_agent(tmp_path, monkeypatch, name):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "notes").write_text("[1, 2]")
    monkeypatch.setenv("KVFERRY_TRACE_FILE", str(tmp_path / name))
    with pytest.raises(kvferry.Error, match="KVFERRY_TRACE_FILE"):
        kvferry.Agent("a", backends=["TCP"])
    assert (tmp_path / "notes").read_text() == "[1, 2]"
