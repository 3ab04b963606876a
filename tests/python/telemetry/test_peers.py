"""What a target has served, and the figures of each peer."""

import os
from pathlib import Path

import numpy as np
import pytest
from scraped_host import TIMEOUT_S, eventually, freeze

import kvferry
from kvferry import Blocks

MIB = 1 << 20
FAKE_CUDA = os.environ.get("FAKE_CUDA_DIR", str(Path(__file__).parents[3] / "build/fake_cuda"))
SERVED = "kvferry_peer_served_bytes_total", "peer", "route", "direction"
CONNECTIONS = "kvferry_peer_connections", "peer", "direction"
IN_FLIGHT = "kvferry_peer_requests_in_flight", "peer"


def first(buffer, nbytes):
    return Blocks([(Blocks.of(buffer).rows[0][0], nbytes, 0)], Blocks.of(buffer).mem_type)


def move(call, ours, peer, theirs, nbytes, **options):
    with call(first(ours, nbytes), peer, first(theirs, nbytes), **options) as request:
        request.wait(TIMEOUT_S)
        return request.report()


@pytest.mark.parametrize("ends", ["stays", "closes"])
@pytest.mark.parametrize(
    ("backend", "route"),
    [("TCP", "shared_memory"), ("TCP", "relay"), ("UCX", "relay"), ("SPRAY", "relay")],
)
def test_a_target_counts_each_request_once(host, start, monkeypatch, backend, route, ends):
    monkeypatch.setenv("KVFERRY_SAME_HOST", str(int(route != "relay")))
    monkeypatch.setenv("KVFERRY_CPUS", "8")
    ours, theirs = np.zeros(8 * MIB, np.uint8), np.ones(8 * MIB, np.uint8)
    target = start("prefill", theirs, backends=[backend])
    initiator = start("decode", ours, backends=[backend], exports=False)
    peer = initiator.add_peer(target.metadata())
    striped = move(initiator.read, ours, peer, theirs, 8 * MIB, notify=b"done")
    assert "on 2 workers" in striped.route_reason
    move(initiator.read, ours, peer, theirs, 5)
    move(initiator.write, ours, peer, theirs, 700, notify=b"done")
    if ends == "closes":
        initiator.close()

    served = {("decode", route, "tx"): 8 * MIB + 5, ("decode", route, "rx"): 700}
    eventually(lambda: host.of("prefill", *SERVED), served)
    assert host.values("kvferry_served_bytes_total", "direction") == {"tx": 8 * MIB + 5, "rx": 700}
    assert host.values("kvferry_served_requests_total", "direction") == {"tx": 2, "rx": 1}
    assert host.values("agent_tx_bytes_total") == {"prefill": 0}
    assert host.values("agent_rx_bytes_total") == {"prefill": 0}


def test_mapped_memory_is_counted_as_the_initiator_counts_it(host, start, monkeypatch):
    monkeypatch.setenv("KVFERRY_SAME_HOST", "1")
    ours, theirs = np.zeros(MIB, np.uint8), kvferry.allocate(MIB)
    target, initiator = start("prefill", theirs), start("decode", ours)
    peer = initiator.add_peer(target.metadata())
    eventually(lambda: move(initiator.read, ours, peer, theirs, 4096).route, "mapped")
    read = host.of("decode", "agent_peer_bytes_total", "route")
    assert read["mapped",] == 4096
    served = {("decode", route, "tx"): nbytes for (route,), nbytes in read.items()}
    eventually(lambda: host.of("prefill", *SERVED), served)


def test_requests_within_an_agent_are_not_served_too(host, start):
    memory = np.zeros(64, np.uint8)
    agent = start("alone", memory)
    move(agent.read, memory[:32], "alone", memory[32:], 32)
    other = start("other", memory, exports=False)
    move(other.read, memory[:32], other.add_peer(agent.metadata()), memory[32:], 7)
    eventually(lambda: host.values("kvferry_served_bytes_total", "direction"), {"tx": 7, "rx": 0})
    assert host.of("alone", *CONNECTIONS)["alone", "outbound"] == 0


def test_cuda_ipc_is_counted_from_an_initiator_that_exits_at_once(host, spawn, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", FAKE_CUDA)
    monkeypatch.setenv("KVFERRY_SAME_HOST", "1")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "gpu")
    _, _, offer = spawn("prefill", on_gpu=True)
    _, pipe, _ = spawn("decode", on_gpu=True)
    pipe.send(offer)
    assert pipe.recv() == "cuda_ipc"
    eventually(lambda: host.of("prefill", *SERVED), {("decode", "cuda_ipc", "tx"): MIB})


def test_requests_in_flight_connections_latency_and_errors_by_peer(host, start, spawn):
    ours, theirs = np.zeros(MIB, np.uint8), np.ones(MIB, np.uint8)
    initiator, healthy = start("decode", ours), start("healthy", theirs)
    process, _, (metadata, blocks) = spawn("ailing")
    initiator.add_peer(healthy.metadata())
    initiator.add_peer(metadata)
    times = [move(initiator.read, ours, "healthy", theirs, 64).transfer_ns for _ in range(3)]
    initiator.read(ours, "ailing", blocks).wait(TIMEOUT_S)
    assert host.of("healthy", *CONNECTIONS) == {("decode", "inbound"): 1, ("decode", "outbound"): 0}
    assert host.of("decode", *CONNECTIONS)["ailing", "outbound"] == 1

    freeze(process)
    requests = [initiator.read(ours, "ailing", blocks) for _ in range(3)]
    assert host.of("decode", *IN_FLIGHT) == {("healthy",): 0, ("ailing",): 3}
    requests.pop().close()
    assert host.of("decode", *IN_FLIGHT)["ailing",] == 2
    process.kill()
    for request in requests:
        with pytest.raises(kvferry.DisconnectedError):
            request.wait(TIMEOUT_S)

    assert host.of("decode", *IN_FLIGHT) == {("healthy",): 0, ("ailing",): 0}
    assert host.of("decode", *CONNECTIONS)["ailing", "outbound"] == 0
    errors = host.of("decode", "kvferry_peer_errors_total", "peer", "status")
    assert errors == {("ailing", "canceled"): 1, ("ailing", "remote_disconnect"): 2}
    histogram = "kvferry_peer_xfer_time_us"
    assert host.of("decode", f"{histogram}_count", "peer") == {("healthy",): 3, ("ailing",): 1}
    microseconds = [(ns + 500) // 1000 for ns in times]
    assert host.of("decode", f"{histogram}_sum", "peer")["healthy",] == sum(microseconds)
    for (peer, bound), count in host.of("decode", f"{histogram}_bucket", "peer", "le").items():
        assert peer != "healthy" or count == sum(us <= float(bound) for us in microseconds)


def test_spray_paths_pass_from_peers_that_have_left_to_new_ones(host, start, monkeypatch):
    monkeypatch.setenv("KVFERRY_SAME_HOST", "0")
    monkeypatch.setenv("KVFERRY_CPUS", "1")
    memory = np.zeros(8192, np.uint8)
    backends = {"SPRAY": {"paths": "1"}}
    target = start("prefill", memory, backends=backends)
    for number in range(40):
        visitor = start(f"decode{number}", memory, backends=backends, exports=False)
        move(visitor.read, memory[:4096], visitor.add_peer(target.metadata()), memory[4096:], 4096)
        visitor.close()

    def sent():
        return host.of("prefill", "kvferry_spray_sent_bytes_total", "peer")

    eventually(lambda: sent().get(("decode39",), 0) >= 4096, True)
    assert len(sent()) == 32
    assert ("(others)",) not in sent()


def test_a_peer_named_as_the_others_adds_no_second_series(host, start):
    memory = np.zeros(64, np.uint8)
    target, initiator = start("prefill", memory), start("(others)", memory, exports=False)
    move(initiator.read, memory[:32], initiator.add_peer(target.metadata()), memory[32:], 9)
    eventually(lambda: host.of("prefill", SERVED[0], "peer"), {("(others)",): 9})


def test_the_new_series_can_be_turned_off_by_name(host, start, monkeypatch):
    monkeypatch.setenv("NIXL_TELEMETRY_ENABLED_METRICS", "kvferry_served_*,*connections")
    memory = np.zeros(64, np.uint8)
    target, initiator = start("prefill", memory), start("decode", memory)
    move(initiator.read, memory[:32], initiator.add_peer(target.metadata()), memory[32:], 9)
    assert {sample.name for sample in host.samples()} == {
        "kvferry_served_bytes_total",
        "kvferry_served_requests_total",
        "kvferry_peer_connections",
    }
